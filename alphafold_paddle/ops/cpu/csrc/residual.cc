// Dropout and the residual sum in one pass.
#include "buffer.h"

// out = x + update * keep, all [rows, columns, width], but keep is [keep_rows, keep_columns, width], where a
// 1 spreads over its axis. An absent x is 0, and an absent keep is 1.
extern "C" void residual(Buffer x, Buffer update, Buffer keep, Buffer out, Index rows, Index columns, Index width,
                         Index keep_rows, Index keep_columns, Index threads) {
#pragma omp parallel num_threads(team(threads, rows * columns * width))
  {
    const Scratch memory(3, width);
    float *base = memory[0], *change = memory[1], *kept = memory[2];
    std::fill_n(kept, width, 1.0f);
#pragma omp for
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) {
        const Index at = (row * columns + column) * width;
        if (x) x.read(at, width, base);
        update.read(at, width, change);
        if (keep) keep.read(((keep_rows > 1) * row * keep_columns + (keep_columns > 1) * column) * width, width, kept);
        for (Index j = 0; j < width; j += kLanes) store(change + j, load(base + j) + load(change + j) * load(kept + j));
        out.write(at, width, change);
      }
    }
  }
}
