// x [rows, width] times sigmoid(logits [rows, width]) times factor [rows]. Either may be absent.
// x may instead have one row for each `repeats` rows of the others.
#include "matrix.h"
#include "threads.h"

extern "C" void gate_forward(Matrix x, Matrix logits, Matrix factor, Matrix out, Index rows, Index width, Index repeats,
                             Index threads) {
  share_out(threads, rows, rows * width, [=](Share share) {
    for (Index i = share.begin; i < share.end; ++i) {
      const float scale = factor ? factor.number(0, i) : 1;
      for_each_vector(1, width, [=, source = repeats > 1 ? i / repeats : i](Index, Index j, Index left) {
        const Vec value = x.get(source, j, left) * scale;
        out.put(i, j, left, logits ? value * sigmoid(logits.get(i, j, left)) : value);
      });
    }
  });
}

extern "C" void gate_backward(Matrix x, Matrix logits, Matrix factor, Matrix grad, Matrix d_x, Matrix d_logits,
                              Index rows, Index width, Index repeats, Index threads) {
  share_out(threads, rows / repeats, rows * width, [=](Share share) {
    const Scratch memory(1, width);
    float* sum = memory[0];
    for (Index source = share.begin; source < share.end; ++source) {
      for (Index first = source * repeats, i = first; i < first + repeats; ++i) {
        const float scale = factor ? factor.number(0, i) : 1;
        for_each_vector(1, width, [=](Index, Index j, Index left) {
          Vec d_value = grad.get(i, j, left) * scale;
          if (logits) {
            const Vec open = sigmoid(logits.get(i, j, left));
            d_value *= open;
            d_logits.put(i, j, left, d_value * x.get(source, j, left) * (1.0f - open));
          }
          if (i > first) d_value += load(sum + j);
          if (i + 1 < first + repeats) store(sum + j, d_value);
          else d_x.put(source, j, left, d_value);
        });
      }
    }
  });
}
