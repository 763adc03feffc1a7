// The inner loop of every product.
#include "product.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace {

template <bool Paired>
ALWAYS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (!Paired) return sum + a * b;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  // What that instruction does, so that the paired layout can be tested on any processor.
  sum += (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
  return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
}

ALWAYS_INLINE void fetch(std::uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

constexpr Index kRound = 4;  // steps between fetches

template <int Rows, int Vectors, bool Paired>
__attribute__((noinline)) Index multiply(const Left& left, const Right& right, Index row, Index column,
                                         Lookahead& ahead, Tile& tile) {
  const Index depth = left.words(left.depth), row_step = left.row_step, a_step = left.depth_step;
  const Index b_step = right.depth_step, rounds = depth / kRound;
  const float* a = left.data + row / Left::kStrip * left.strip_step + row % Left::kStrip * row_step;
  const float* b = right.data + column / kPanel * right.panel_step;

  Vec sums[Rows][Vectors] = {};
  const auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec scalar = (Vec)(Bits{} + load<std::uint32_t>(a + r * row_step));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add<Paired>(sums[r][v], scalar, load(b + v * kLanes));
    }
    a += a_step;
    b += b_step;
    // Keeps the compiler from mixing one step's loads into another, which would push sums out of their registers.
    asm volatile("" : "+r"(a), "+r"(b) : : "memory");
  };

  // While the rows go by one panel, each tile fetches a stretch of the next.
  std::uintptr_t next_panel = reinterpret_cast<std::uintptr_t>(b) + 4 * right.panel_step + row / Rows * rounds * 64;
  Lookahead::Stream soon = ahead.take(rounds);
  for (Index round = 0; round < rounds; ++round, next_panel += 64, soon.address += soon.step) {
    fetch(soon.address);
    fetch(soon.address + 64);
    fetch(next_panel);
#pragma GCC unroll 4
    for (Index k = 0; k < kRound; ++k) step();
  }
  for (Index k = rounds * kRound; k < depth; ++k) step();

#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(tile.sums[r] + v * kLanes, sums[r][v]);
  }
  return Rows;
}

// The tallest tile whose sums fit the registers; but 8 rows go as 4 + 4, not as 6 + 1 + 1.
template <int Vectors, bool Paired, typename... Arguments>
ALWAYS_INLINE Index choose_rows(Index rows, Arguments&... arguments) {
  constexpr int kTall = 2 * Vectors * kLanes > kPanel ? 6 : 8;
  if (rows >= kTall && (kTall == 8 || rows != 8)) return multiply<kTall, Vectors, Paired>(arguments...);
  return rows >= 4 ? multiply<4, Vectors, Paired>(arguments...) : multiply<1, Vectors, Paired>(arguments...);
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
