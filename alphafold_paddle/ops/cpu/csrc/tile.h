// The product of small matrices that are already in cache, one register tile at a time.
#pragma once

#include "buffer.h"

// The left operand: read one number at a time, so it may be transposed at no cost.
struct Left {
  const float* data;
  Index row_step, depth_step;

  Left from_row(Index row) const { return {data + row * row_step, row_step, depth_step}; }
};

inline Left as_is(const Scratch& m) { return {m[0], m.stride, 1}; }
inline Left transposed(const Scratch& m) { return {m[0], 1, m.stride}; }

enum class Into { kOverwrite, kAdd };

namespace tile {

constexpr int kRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectors = 4;  // 32 registers
#else
constexpr int kVectors = 2;  // 16 registers
#endif

template <int Rows, int Vectors>
inline void multiply(Index depth, Left a, const float* b, Index b_stride, float* c, Index c_stride, Into into) {
  Vec sums[Rows][Vectors] = {};
  for (Index k = 0; k < depth; ++k, a.data += a.depth_step, b += b_stride) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a.data[r * a.row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += left * load(b + v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      store(to, into == Into::kAdd ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

// A strip of columns, whose part of b stays in the first-level cache while the rows of a go by.
template <int Vectors>
void strip(Index rows, Index depth, Left a, const float* b, Index b_stride, float* c, Index c_stride, Into into) {
  Index r = 0;
  for (; r + kRows <= rows; r += kRows)
    multiply<kRows, Vectors>(depth, a.from_row(r), b, b_stride, c + r * c_stride, c_stride, into);
  for (; r + 2 <= rows; r += 2)
    multiply<2, Vectors>(depth, a.from_row(r), b, b_stride, c + r * c_stride, c_stride, into);
  if (r < rows) multiply<1, Vectors>(depth, a.from_row(r), b, b_stride, c + r * c_stride, c_stride, into);
}

}  // namespace tile

// c [rows, columns] = a [rows, depth] b [depth, columns]. The columns are rounded up to whole vectors.
inline void product(Index rows, Index depth, Index columns, Left a, const Scratch& b, const Scratch& c,
                    Into into = Into::kOverwrite) {
  const Index end = whole_vectors(columns);
  Index j = 0;
  for (; j + tile::kVectors * kLanes <= end; j += tile::kVectors * kLanes)
    tile::strip<tile::kVectors>(rows, depth, a, b[0] + j, b.stride, c[0] + j, c.stride, into);
  for (; j + 2 * kLanes <= end; j += 2 * kLanes)
    tile::strip<2>(rows, depth, a, b[0] + j, b.stride, c[0] + j, c.stride, into);
  if (j < end) tile::strip<1>(rows, depth, a, b[0] + j, b.stride, c[0] + j, c.stride, into);
}
