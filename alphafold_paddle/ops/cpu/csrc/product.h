// The product of two operands that are in cache, one register tile at a time. Every kernel's arithmetic ends here.
#pragma once

#include "lookahead.h"
#include "operands.h"

constexpr Index kMostTileRows = 8;

struct Tile {
  alignas(64) float sums[kMostTileRows][kPanel];
};

// Leaves in `tile` the sums from (row, column) on, and returns how many rows it took. See product.cc.
Index multiply_tile(const Left& a, const Right& b, Index row, Index column, Lookahead& ahead, Tile& tile);

// Calls `emit(row, column, left, sums)` for each vector of a b. Lanes past the last column hold anything.
template <typename Emit>
ALWAYS_INLINE void product(const Left& a, const Right& b, Lookahead& ahead, Emit emit) {
  Tile tile;
  const Index rows = a.rows, columns = b.columns;
  for (Index j = 0; j < columns; j += kPanel) {
    for (Index i = 0; i < rows;) {
      const Index count = multiply_tile(a, b, i, j, ahead, tile);
      if (j + kPanel <= columns) {
        for (Index r = 0; r < count; ++r) {
#pragma GCC unroll 4
          for (Index v = 0; v < kPanel; v += kLanes) emit(i + r, j + v, kLanes, load(tile.sums[r] + v));
        }
      } else {
        for_each_vector(count, columns - j, [&](Index r, Index v, Index left) {
          emit(i + r, j + v, left, load(tile.sums[r] + v));
        });
      }
      i += count;
    }
  }
}
