// x [rows, width] times sigmoid(logits [rows, width]) times factor [rows]. Either may be absent.
#include "buffer.h"

namespace {

float factor_of(Buffer factor, Index row) {
  float value = 1;
  if (factor) factor.read(row, 1, &value);
  return value;
}

}  // namespace

extern "C" void gate_forward(Buffer x, Buffer logits, Buffer factor, Buffer out, Index rows, Index width,
                             Index threads) {
#pragma omp parallel num_threads(team(threads, rows * width))
  {
    const Scratch memory(2, width);
    float *value = memory[0], *logit = memory[1];
#pragma omp for
    for (Index i = 0; i < rows; ++i) {
      const float scale = factor_of(factor, i);
      x.read(i * width, width, value);
      if (logits) logits.read(i * width, width, logit);
      for (Index j = 0; j < width; j += kLanes)
        store(value + j, load(value + j) * scale * (logits ? sigmoid(load(logit + j)) : splat(1)));
      out.write(i * width, width, value);
    }
  }
}

extern "C" void gate_backward(Buffer x, Buffer logits, Buffer factor, Buffer grad, Buffer d_x, Buffer d_logits,
                              Index rows, Index width, Index threads) {
#pragma omp parallel num_threads(team(threads, rows * width))
  {
    const Scratch memory(3, width);
    float *value = memory[0], *logit = memory[1], *incoming = memory[2];
#pragma omp for
    for (Index i = 0; i < rows; ++i) {
      const float scale = factor_of(factor, i);
      grad.read(i * width, width, incoming);
      if (logits) {
        x.read(i * width, width, value);
        logits.read(i * width, width, logit);
      }
      for (Index j = 0; j < width; j += kLanes) {
        const Vec open = logits ? sigmoid(load(logit + j)) : splat(1), d_value = load(incoming + j) * scale * open;
        store(incoming + j, d_value);
        store(value + j, d_value * load(value + j) * (1.0f - open));
      }
      d_x.write(i * width, width, incoming);
      if (logits) d_logits.write(i * width, width, value);
    }
  }
}
