// The inner loop of every product: a tile of sums that stays in registers.
#pragma once

#include "lookahead.h"
#include "operands.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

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

// Calls `emit(row, column, sums)`, counted from the tile's corner, for each of its vectors.
template <int Rows, int Vectors, bool Paired, typename Emit>
ALWAYS_INLINE void multiply(const Left& left, const Right& right, Index row, Index column, Lookahead& ahead,
                            Emit emit) {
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
    for (int v = 0; v < Vectors; ++v) emit(r, v * kLanes, sums[r][v]);
  }
}
