// Layer norm of a tile of rows. The backward pass takes the statistics again, which costs less than storing them.
#pragma once

#include <cmath>

#include "sums.h"

// One thread's layer norm, for up to `rows` rows at a time.
class Norm {
 public:
  Norm(Matrix scale, Matrix offset, Index rows, Index width, float epsilon)
      : width_(width), epsilon_(epsilon), affine_(2, width), standard_(rows, width), inverse_(rows) {
    copy(scale, affine_.from(kScale), 1, width);
    copy(offset, affine_.from(kOffset), 1, width);
  }

  // An absent `out` only prepares for `backward`.
  void forward(Matrix x, Matrix out, Index rows) {
    const Index width = width_;
    const float share = 1.0f / width, *scale = affine_[kScale], *offset = affine_[kOffset];
    // The rows' statistics come first and apart, so that their long chains of sums overlap.
    for (Index i = 0; i < rows; ++i) {
      float* row = standard_[i];
      Vec sum{}, squares{};
      for_each_vector(1, width, [&](Index, Index j, Index left) { sum += x.get(i, j, left); });
      const float mean = sum_lanes(sum) * share;
      for_each_vector(1, width, [&](Index, Index j, Index left) {
        const Vec centred = first_lanes(x.get(i, j, left) - mean, left);
        store(row + j, centred);
        squares += centred * centred;
      });
      inverse_[i] = 1 / std::sqrt(sum_lanes(squares) * share + epsilon_);
    }
    for (Index i = 0; i < rows; ++i) {
      for_each_vector(1, width, [=, row = standard_[i], inverse = inverse_[i]](Index, Index j, Index left) {
        const Vec standard = load(row + j) * inverse;
        store(row + j, standard);
        if (out) out.put(i, j, left, standard * load(scale + j) + load(offset + j));
      });
    }
  }

  // For the rows of the last `forward`. The gradients of the scale and the offset are added to `sums` [2, width].
  void backward(Matrix d_out, Matrix d_x, Index rows, const Accumulator& sums) const {
    const Index width = width_;
    const float share = 1.0f / width, *scale = affine_[kScale];
    for (Index i = 0; i < rows; ++i) {
      const float* row = standard_[i];
      Vec sum{}, along_row{};
      for_each_vector(1, width, [&](Index, Index j, Index left) {
        const Vec g = d_out.get(i, j, left), weighted = g * load(row + j);
        add_to(sums.at(kScale, j), weighted);
        add_to(sums.at(kOffset, j), g);
        sum += g * load(scale + j);
        along_row += weighted * load(scale + j);
      });
      const float mean = sum_lanes(sum) * share, projection = sum_lanes(along_row) * share, inverse = inverse_[i];
      for_each_vector(1, width, [&](Index, Index j, Index left) {
        const Vec d = (d_out.get(i, j, left) * load(scale + j) - mean - load(row + j) * projection) * inverse;
        d_x.put(i, j, left, d);
      });
    }
  }

  static void write_gradients(const SplitSum& sums, Matrix d_scale, Matrix d_offset) {
    sums.add_up(1, [=](Index i, Index j, Index left, Vec total) {
      (i == kScale ? d_scale : d_offset).put(0, j, left, total);
    });
  }

 private:
  enum { kScale, kOffset };
  const Index width_;
  const float epsilon_;
  const Scratch affine_, standard_;
  std::vector<float> inverse_;
};
