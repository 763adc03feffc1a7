// Dropout and the residual sum in one pass.
#include "matrix.h"
#include "threads.h"

// out = x + update * keep, all [rows, columns, width], but keep is [keep_rows, keep_columns, width], where a
// 1 spreads over its axis. An absent x is 0, and an absent keep is 1.
extern "C" void residual(Matrix x, Matrix update, Matrix keep, Matrix out, Index rows, Index columns, Index width,
                         Index keep_rows, Index keep_columns, Index threads) try {
  share_out(threads, rows, rows * columns * width, [=](Share share) {
    for (Index row = share.begin; row < share.end; ++row) {
      const Matrix mask = keep.from(keep_rows > 1 ? row * keep_columns : 0).with_stride(keep_columns > 1 ? width : 0);
      for_each_vector(columns, width, [=, first = row * columns](Index i, Index j, Index left) {
        Vec v = update.get(first + i, j, left);
        if (mask) v *= mask.get(i, j, left);
        out.put(first + i, j, left, x ? x.get(first + i, j, left) + v : v);
      });
    }
  });
} OR_OUT_OF_MEMORY
