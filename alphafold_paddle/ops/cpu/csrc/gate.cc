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

  Index source_of(Index i) const { return repeats > 1 ? i / repeats : i; }
};

// `count` places of a grid [rows, columns, width] from `first` on, all in one row.
struct Band {
  static constexpr Index kMost = 32;  // whole cache lines of the transposed rows
  Index first, count, first_channel, column;

  // Its part [width, count] of a tensor [rows, width, columns].
  Matrix of(Matrix by_channel) const { return by_channel.from(first_channel, column); }
};

// Calls `action` with each band, and two scratch matrices [count, width].
template <typename Action>
void for_each_band(Index rows, Index columns, Index width, Index threads, Action action) {
  const Index bands = ceil_div(columns, Band::kMost);
  share_out(threads, rows * bands, rows * columns * width, [=](Share share) {
    const Scratch one(Band::kMost, width), other(Band::kMost, width);
    for (Index task = share.begin; task < share.end; ++task) {
      const Index row = task / bands, column = task % bands * Band::kMost;
      action({row * columns + column, std::min(Band::kMost, columns - column), row * width, column}, one, other);
    }
  });
}

}  // namespace

extern "C" void gate_forward(Matrix x, Matrix logits, Matrix factor, Matrix out, Index rows, Index width, Index repeats,
                             Index threads) try {
  const Gate gate{x, logits, factor, width, repeats};
  share_out(threads, rows, rows * width, [=](Share share) {
    for (Index i = share.begin; i < share.end; ++i) gate.forward(i, out.from(i));
  });
} OR_OUT_OF_MEMORY

extern "C" void gate_backward(Matrix x, Matrix logits, Matrix factor, Matrix grad, Matrix d_x, Matrix d_logits,
                              Index rows, Index width, Index repeats, Index threads) try {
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
} OR_OUT_OF_MEMORY

// The gate of a grid [rows, columns, width], whose result is [rows, width, columns].
extern "C" void by_channel_forward(Matrix x, Matrix logits, Matrix factor, Matrix out, Index rows, Index columns,
                                   Index width, Index threads) try {
  const Gate gate{x, logits, factor, width, 1};
  for_each_band(rows, columns, width, threads, [=](Band band, Matrix gated, Matrix) {
    for (Index i = 0; i < band.count; ++i) gate.forward(band.first + i, gated.from(i));
    transpose(gated, band.of(out), band.count, width);
  });
} OR_OUT_OF_MEMORY

// From the result, which the product that follows keeps anyway, and not from x.
extern "C" void by_channel_backward(Matrix out, Matrix logits, Matrix factor, Matrix grad, Matrix d_x, Matrix d_logits,
                                    Index rows, Index columns, Index width, Index threads) try {
  for_each_band(rows, columns, width, threads, [=](Band band, Matrix d_out, Matrix value) {
    transpose(band.of(grad), d_out, width, band.count);
    if (logits) transpose(band.of(out), value, width, band.count);
    for (Index i = 0, place = band.first; i < band.count; ++i, ++place) {
      for_each_vector(1, width, [=, scale = factor.number(0, place)](Index, Index j, Index left) {
        const Vec d = d_out.get(i, j, kLanes), open = logits ? sigmoid(logits.get(place, j, left)) : splat(1);
        d_x.put(place, j, left, d * open * scale);
        if (logits) d_logits.put(place, j, left, d * value.get(i, j, kLanes) * (1.0f - open));
      });
    }
  });
} OR_OUT_OF_MEMORY
