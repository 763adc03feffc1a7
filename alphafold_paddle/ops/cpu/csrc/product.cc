// Tiles of every shape, for the edges of a product.
#include "product.h"

namespace {

template <int Rows, int Vectors, bool Paired>
__attribute__((noinline)) Index fill(const Left& a, const Right& b, Index row, Index column, Lookahead& ahead,
                                     Tile& tile) {
  multiply<Rows, Vectors, Paired>(a, b, row, column, ahead,
                                  [&](Index r, Index v, Vec sums) { store(tile.sums[r] + v, sums); });
  return Rows;
}

// The tallest tile whose sums fit the registers; but 8 rows go as 4 + 4, not as 6 + 1 + 1.
template <int Vectors, bool Paired, typename... Arguments>
ALWAYS_INLINE Index choose_rows(Index rows, Arguments&... arguments) {
  constexpr int kTall = 2 * Vectors * kLanes > kPanel ? 6 : 8;
  if (rows >= kTall && (kTall == 8 || rows != 8)) return fill<kTall, Vectors, Paired>(arguments...);
  return rows >= 4 ? fill<4, Vectors, Paired>(arguments...) : fill<1, Vectors, Paired>(arguments...);
}

template <bool Paired, int Vectors = kPanel / kLanes, typename... Arguments>
ALWAYS_INLINE Index choose_columns(Index rows, Index columns, Arguments&... arguments) {
  if constexpr (Vectors > 1)
    if (columns <= (Vectors - 1) * kLanes) return choose_columns<Paired, Vectors - 1>(rows, columns, arguments...);
  return choose_rows<Vectors, Paired>(rows, arguments...);
}

}  // namespace

Index multiply_tile(const Left& a, const Right& b, Index row, Index column, Lookahead& ahead, Tile& tile) {
  const Index rows = std::min(a.rows - row, Left::kStrip - row % Left::kStrip);
  if constexpr (kBf16 == Arithmetic::kPaired)
    if (a.is_paired()) return choose_columns<true>(rows, b.columns - column, a, b, row, column, ahead, tile);
  return choose_columns<false>(rows, b.columns - column, a, b, row, column, ahead, tile);
}
