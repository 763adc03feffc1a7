// Dropout and the residual sum in one pass.
#include "matrix.h"
#include "threads.h"

namespace {
using Word = std::uint32_t;

// The twin of `_mix` in ops/dropout.py, for one word or a vector of them.
template <typename Words>
ALWAYS_INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x21F0AAADu;
  x = (x ^ x >> 15) * 0x735A2D97u;
  return x ^ x >> 15;
}

template <int... Lane>
constexpr Bits lane_numbers(std::integer_sequence<int, Lane...>) {
  return Bits{Lane...};
}
}  // namespace

// out = x + dropout(update), all [rows, columns, width]. An absent x is 0. Without a `key`, which points to two int64,
// nothing is dropped. The mask repeats along `shared_axis`, unless that is -1.
extern "C" void residual(Matrix x, Matrix update, Matrix out, Index rows, Index columns, Index width, const Index* key,
                         Index site, Index threshold, float scale, Index shared_axis, Index first_row,
                         Index threads) try {
  share_out(threads, rows, rows * columns * width, [=](Share share) {
    const Word first = key ? mix<Word>(key[0] ^ site) : 0, second = key ? mix<Word>(key[1] ^ site) : 0;
    for (Index row = share.begin; row < share.end; ++row) {
      const Word of_row = mix<Word>(first + (shared_axis == 0 ? 0 : first_row + row)) ^ second;
      for (Index column = 0, cell = row * columns; column < columns; ++column, ++cell) {
        const Bits of_cell = mix<Word>(of_row + (shared_axis == 1 ? 0 : column)) + lane_numbers(EachLane{});
        for_each_vector(1, width, [=](Index, Index j, Index left) {
          Vec v = update.get(cell, j, left);
          if (key) v *= mix(of_cell + Word(j)) >> 8 >= Word(threshold) ? splat(scale) : Vec{};
          out.put(cell, j, left, x ? x.get(cell, j, left) + v : v);
        });
      }
    }
  });
} OR_OUT_OF_MEMORY
