// Layer norm over the last axis of x [rows, width].
#include "norm.h"

constexpr Index kNormRows = 8;

extern "C" void layer_norm_forward(Matrix x, Matrix scale, Matrix offset, Matrix out, Index rows, Index width,
                                   float epsilon, Index threads) try {
  share_out(threads, rows, rows * width, [&](Share share) {
    Norm norm(scale, offset, kNormRows, width, epsilon);
    for (Index i = share.begin; i < share.end; i += kNormRows)
      norm.forward(x.from(i), out.from(i), std::min(kNormRows, share.end - i));
  });
} OR_OUT_OF_MEMORY

extern "C" void layer_norm_backward(Matrix x, Matrix scale, Matrix offset, Matrix grad, Matrix d_x, Matrix d_scale,
                                    Matrix d_offset, Index rows, Index width, float epsilon, Index threads) try {
  Shares shares(threads, rows, rows * width);
  SplitSum sums(shares.count(), 2, width);
  shares.run([&] {
    Norm norm(scale, offset, kNormRows, width, epsilon);
    while (const Share* share = shares.take()) {
      for (Index i = share->begin; i < share->end; i += kNormRows) {
        norm.forward(x.from(i), {}, std::min(kNormRows, share->end - i));
        norm.backward(grad.from(i), d_x.from(i), std::min(kNormRows, share->end - i), sums.part(share->index));
      }
    }
  });
  Norm::write_gradients(sums, d_scale, d_offset);
} OR_OUT_OF_MEMORY
