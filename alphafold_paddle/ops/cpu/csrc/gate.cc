// x [rows, width] times sigmoid(logits [rows, width]) times factor [rows]. Either may be absent.
#include "matrix.h"
#include "threads.h"

namespace {

struct Gate {
  Matrix x, logits, factor;
  Index width, repeats;  // x has one row for each `repeats` rows of the others

  // Row i, into the first row of `out`.
  ALWAYS_INLINE void forward(Index i, Matrix out) const {
    const float scale = factor ? factor.number(0, i) : 1;
    for_each_vector(1, width, [*this, i, out, scale, source = source_of(i)](Index, Index j, Index left) {
      const Vec value = x.get(source, j, left) * scale;
      out.put(0, j, left, logits ? value * sigmoid(logits.get(i, j, left)) : value);
    });
  }

  // From row i's gradient, the first row of `grad`. Calls `emit(column, left, gradient of x)`.
  template <typename Emit>
  ALWAYS_INLINE void backward(Index i, Matrix grad, Matrix d_logits, Emit emit) const {
    const float scale = factor ? factor.number(0, i) : 1;
    for_each_vector(1, width, [=, *this, source = source_of(i)](Index, Index j, Index left) {
      Vec d_value = grad.get(0, j, left) * scale;
      if (logits) {
        const Vec open = sigmoid(logits.get(i, j, left));
        d_value *= open;
        d_logits.put(i, j, left, d_value * x.get(source, j, left) * (1.0f - open));
      }
      emit(j, left, d_value);
    });
  }

  Index source_of(Index i) const { return repeats > 1 ? i / repeats : i; }
};

// Calls `action(first, count, turned, band)` for bands of a grid [rows, columns, width]: `count` places from `first`
// on, their part [width, count] of `by_channel` [rows, width, columns], and scratch memory [count, width].
template <typename Action>
void for_each_band(Matrix by_channel, Index rows, Index columns, Index width, Index threads, Action action) {
  constexpr Index kBand = 32;  // whole cache lines of the transposed rows
  const Index bands = ceil_div(columns, kBand);
  share_out(threads, rows * bands, rows * columns * width, [=](Share share) {
    const Scratch band(kBand, width);
    for (Index task = share.begin; task < share.end; ++task) {
      const Index row = task / bands, column = task % bands * kBand;
      action(row * columns + column, std::min(kBand, columns - column), by_channel.from(row * width, column), band);
    }
  });
}

}  // namespace

extern "C" void gate_forward(Matrix x, Matrix logits, Matrix factor, Matrix out, Index rows, Index width, Index repeats,
                             Index threads) {
  const Gate gate{x, logits, factor, width, repeats};
  share_out(threads, rows, rows * width, [=](Share share) {
    for (Index i = share.begin; i < share.end; ++i) gate.forward(i, out.from(i));
  });
}

extern "C" void gate_backward(Matrix x, Matrix logits, Matrix factor, Matrix grad, Matrix d_x, Matrix d_logits,
                              Index rows, Index width, Index repeats, Index threads) {
  const Gate gate{x, logits, factor, width, repeats};
  share_out(threads, rows / repeats, rows * width, [=](Share share) {
    const Scratch memory(1, width);
    float* sum = memory[0];
    for (Index source = share.begin; source < share.end; ++source) {
      for (Index first = source * repeats, i = first; i < first + repeats; ++i) {
        gate.backward(i, grad.from(i), d_logits, [=](Index j, Index left, Vec d_value) {
          if (i > first) d_value += load(sum + j);
          if (i + 1 < first + repeats) store(sum + j, d_value);
          else d_x.put(source, j, left, d_value);
        });
      }
    }
  });
}

// The gate of a grid [rows, columns, width], whose result is [rows, width, columns].
extern "C" void by_channel_forward(Matrix x, Matrix logits, Matrix factor, Matrix out, Index rows, Index columns,
                                   Index width, Index threads) {
  const Gate gate{x, logits, factor, width, 1};
  for_each_band(out, rows, columns, width, threads, [=](Index first, Index count, Matrix turned, Matrix band) {
    for (Index i = 0; i < count; ++i) gate.forward(first + i, band.from(i));
    transpose(band, turned, count, width);
  });
}

extern "C" void by_channel_backward(Matrix x, Matrix logits, Matrix factor, Matrix grad, Matrix d_x, Matrix d_logits,
                                    Index rows, Index columns, Index width, Index threads) {
  const Gate gate{x, logits, factor, width, 1};
  for_each_band(grad, rows, columns, width, threads, [=](Index first, Index count, Matrix turned, Matrix band) {
    transpose(turned, band, width, count);
    for (Index i = first; i < first + count; ++i)
      gate.backward(i, band.from(i - first), d_logits, [=](Index j, Index left, Vec d) { d_x.put(i, j, left, d); });
  });
}
