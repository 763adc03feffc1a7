// Exchanging two neighbouring axes.
#include "matrix.h"
#include "threads.h"

// x [outer, first, second, inner] to out [outer, second, first, inner].
extern "C" void swap_axes(Matrix x, Matrix out, Index outer, Index first, Index second, Index inner,
                          Index threads) try {
  // A band of x's rows gives each row of the result a stretch of whole cache lines.
  const Index band = inner > 1 ? 8 : 64, bands = ceil_div(first, band);
  x = x.with_stride(second * inner);
  out = out.with_stride(first * inner);
  share_out(threads, outer * bands, outer * first * second * inner, [=](Share share) {
    for (Index task = share.begin; task < share.end; ++task) {
      const Index row = task % bands * band, rows = std::min(band, first - row);
      const Matrix from = x.from(task / bands * first + row), to = out.from(task / bands * second, row * inner);
      if (inner == 1) {
        transpose(from, to, rows, second);
        continue;
      }
      for (Index j = 0; j < second; ++j)
        for (Index i = 0; i < rows; ++i)
          std::memcpy(to.from(j, i * inner).data, from.from(i, j * inner).data, inner * x.number_size());
    }
  });
} OR_OUT_OF_MEMORY
