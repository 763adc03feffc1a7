// Layer norm over the last axis of x [rows, width].
#include "norm.h"
#include "threads.h"

constexpr Index kNormRows = 8;

extern "C" void layer_norm_forward(Matrix x, Matrix scale, Matrix offset, Matrix out, Index rows, Index width,
                                   float epsilon, Index threads) {
  share_out(threads, rows, rows * width, [&](Share share) {
    Norm norm(scale, offset, kNormRows, width, epsilon);
    for (Index i = share.begin; i < share.end; i += kNormRows)
      norm.forward(x.from(i), out.from(i), std::min(kNormRows, share.end - i));
  });
}

extern "C" void layer_norm_backward(Matrix x, Matrix scale, Matrix offset, Matrix grad, Matrix d_x, Matrix d_scale,
                                    Matrix d_offset, Index rows, Index width, float epsilon, Index threads) {
  const Index parts = parts_for(threads, rows, rows * width);
  std::vector<std::unique_ptr<Norm>> norms(parts);
  in_parallel(parts, [&](Index part) {
    Norm& norm = *(norms[part] = std::make_unique<Norm>(scale, offset, kNormRows, width, epsilon));
    const Share share(part, parts, rows);
    for (Index i = share.begin; i < share.end; i += kNormRows) {
      norm.forward(x.from(i), {}, std::min(kNormRows, share.end - i));
      norm.backward(grad.from(i), d_x.from(i), std::min(kNormRows, share.end - i));
    }
  });
  for (Index part = 1; part < parts; ++part) *norms[0] += *norms[part];
  norms[0]->write_gradients(d_scale, d_offset);
}
