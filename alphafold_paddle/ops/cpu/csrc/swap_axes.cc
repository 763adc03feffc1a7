// Transposition in square tiles, so that both the reads and the writes use whole cache lines.
#include "buffer.h"

namespace {

constexpr Index kTile = 16;

template <typename T>
void swap(const T* x, T* out, Index outer, Index first, Index second, Index inner, Index threads) {
  const Index down = ceil_div(first, kTile), across = ceil_div(second, kTile);
#pragma omp parallel for num_threads(team(threads, outer * first * second * inner))
  for (Index task = 0; task < outer * down * across; ++task) {
    const Index base = task / (down * across) * first * second;
    // Tiles go along the shorter axis first, which keeps the pages in use few.
    const Index tile = task % (down * across), by_rows = down > across;
    const Index i0 = (by_rows ? tile / across : tile % down) * kTile;
    const Index j0 = (by_rows ? tile % across : tile / down) * kTile;
    const Index rows = std::min(kTile, first - i0), columns = std::min(kTile, second - j0);
    const T* from = x + (base + i0 * second + j0) * inner;
    T* to = out + (base + j0 * first + i0) * inner;
    if (inner > 1) {
      for (Index j = 0; j < columns; ++j)
        for (Index i = 0; i < rows; ++i)
          std::memcpy(to + (j * first + i) * inner, from + (i * second + j) * inner, sizeof(T) * inner);
      continue;
    }
    // By way of a copy: at a stride that is a power of two, a tile's lines would evict each other.
    T turned[kTile][kTile];
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < columns; ++j) turned[j][i] = from[i * second + j];
    for (Index j = 0; j < columns; ++j) {
      if (rows == kTile) std::memcpy(to + j * first, turned[j], sizeof turned[j]);
      else std::copy_n(turned[j], rows, to + j * first);
    }
  }
}

}  // namespace

// x [outer, first, second, inner] to out [outer, second, first, inner].
extern "C" void swap_axes(Buffer x, Buffer out, Index outer, Index first, Index second, Index inner,
                          Index threads) {
  if (x.is_bf16)
    swap(static_cast<std::uint16_t*>(x.data), static_cast<std::uint16_t*>(out.data), outer, first, second, inner, threads);
  else
    swap(static_cast<float*>(x.data), static_cast<float*>(out.data), outer, first, second, inner, threads);
}
