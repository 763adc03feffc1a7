// Layer norm over the last axis. The backward pass takes the statistics again rather than storing them.
#include <cmath>

#include "buffer.h"

namespace {

// Brings a row to mean 0 and variance 1, and returns 1 / its deviation. `real` is 1 on the row's entries
// and 0 on the padding after them.
float standardize(float* row, const float* real, Index width, float epsilon) {
  Vec sum{}, squares{};
  for (Index j = 0; j < width; j += kLanes) sum += load(row + j);
  const float mean = sum_lanes(sum) / width;
  for (Index j = 0; j < width; j += kLanes) {
    const Vec centred = load(real + j) > 0.0f ? load(row + j) - mean : Vec{};
    store(row + j, centred);
    squares += centred * centred;
  }
  const float inverse = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
  for (Index j = 0; j < width; j += kLanes) store(row + j, load(row + j) * inverse);
  return inverse;
}

}  // namespace

extern "C" void layer_norm_forward(Buffer x, Buffer scale, Buffer offset, Buffer out, Index rows, Index width,
                                   float epsilon, Index threads) {
#pragma omp parallel num_threads(team(threads, rows * width))
  {
    const Scratch memory(5, width);
    float *gain = memory[0], *shift = memory[1], *real = memory[2], *row = memory[3], *result = memory[4];
    scale.read(0, width, gain);
    offset.read(0, width, shift);
    std::fill_n(real, width, 1.0f);
#pragma omp for
    for (Index i = 0; i < rows; ++i) {
      x.read(i * width, width, row);
      standardize(row, real, width, epsilon);
      for (Index j = 0; j < width; j += kLanes) store(result + j, load(row + j) * load(gain + j) + load(shift + j));
      out.write(i * width, width, result);
    }
  }
}

extern "C" void layer_norm_backward(Buffer x, Buffer scale, Buffer grad, Buffer d_x, Buffer d_scale,
                                    Buffer d_offset, Index rows, Index width, float epsilon, Index threads) {
  const Index parts = parts_for(rows);
  const Scratch scale_sums(parts, width), offset_sums(parts, width);
#pragma omp parallel for num_threads(team(threads, rows * width))
  for (Index part = 0; part < parts; ++part) {
    const Scratch memory(5, width);
    float *gain = memory[0], *real = memory[1], *row = memory[2], *incoming = memory[3], *result = memory[4];
    scale.read(0, width, gain);
    std::fill_n(real, width, 1.0f);
    const Part range(part, parts, rows);
    for (Index i = range.begin; i < range.end; ++i) {
      x.read(i * width, width, row);
      grad.read(i * width, width, incoming);
      const float inverse = standardize(row, real, width, epsilon);
      Vec sum{}, along_row{};
      for (Index j = 0; j < width; j += kLanes) {
        const Vec g = load(incoming + j), scaled = g * load(gain + j);
        store(scale_sums[part] + j, load(scale_sums[part] + j) + g * load(row + j));
        store(offset_sums[part] + j, load(offset_sums[part] + j) + g);
        sum += scaled;
        along_row += scaled * load(row + j);
      }
      const float mean = sum_lanes(sum) / width, projection = sum_lanes(along_row) / width;
      for (Index j = 0; j < width; j += kLanes)
        store(result + j, (load(incoming + j) * load(gain + j) - mean - load(row + j) * projection) * inverse);
      d_x.write(i * width, width, result);
    }
  }
  scale_sums.fold(parts, 1);
  offset_sums.fold(parts, 1);
  d_scale.write(0, width, scale_sums[0]);
  d_offset.write(0, width, offset_sums[0]);
}
