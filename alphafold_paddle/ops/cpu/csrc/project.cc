// Layer norm, then several linear layers that read its result, a tile of rows at a time. The normalised rows never
// leave the cache, and the backward pass needs only x [rows, width].
#include "norm.h"

namespace {

constexpr Index kTileRows = 96;

// One layer: weights [width, n], bias [n] or none, and its result or that result's gradient [rows, n].
struct Layer {
  Matrix weights, bias, rows;
  Index n() const { return weights.stride; }
};

// The tensors come as `count` triples.
std::vector<Layer> layers_of(const Matrix* tensors, Index count, const Index* widths) {
  std::vector<Layer> layers;
  for (Index i = 0; i < count; ++i, tensors += 3)
    layers.push_back({tensors[0].with_stride(widths[i]), tensors[1], tensors[2].with_stride(widths[i])});
  return layers;
}

Index operations(const std::vector<Layer>& layers, Index rows, Index width) {
  Index columns = 0;
  for (const Layer& layer : layers) columns += layer.n();
  return rows * width * (1 + columns / 32);
}

// Calls `action(first row, rows, rows of the next tile)` for each tile of a share.
template <typename Action>
void for_each_tile(Share tiles, Index rows, Action action) {
  const Index end = std::min(tiles.end * kTileRows, rows);
  for (Index row = tiles.begin * kTileRows; row < end; row += kTileRows)
    action(row, std::min(kTileRows, end - row), std::min(kTileRows, end - row - kTileRows));
}

// One thread's forward pass.
class Forward {
 public:
  Forward(const std::vector<Layer>& layers, Matrix scale, Matrix offset, Index width, float epsilon, Arithmetic mode)
      : norm_(scale, offset, kTileRows, width, epsilon), layers_(layers), width_(width), normed_(kTileRows, width),
        input_(kTileRows, width, mode) {
    for (const Layer& layer : layers)
      weights_.emplace_back(width, layer.n(), mode).take(layer.weights, width, layer.n());
  }

  void run(Matrix x, Index row, Index rows, Index next_rows) {
    norm_.forward(x.from(row), normed_, rows);
    input_.borrow(normed_, rows, width_);
    ahead_.clear();
    for (std::size_t l = 1; l < layers_.size(); ++l) ahead_.add(layers_[l].rows.from(row), rows, layers_[l].n());
    ahead_.add(x.from(row + rows), next_rows, width_);
    ahead_.add(layers_[0].rows.from(row + rows), next_rows, layers_[0].n());
    for (std::size_t l = 0; l < layers_.size(); ++l) {
      const Matrix bias = layers_[l].bias, out = layers_[l].rows.from(row);
      product(input_, weights_[l], ahead_, [=](Index i, Index j, Index left, Vec sums) {
        out.put(i, j, left, bias ? sums + bias.get(0, j, left) : sums);
      });
    }
  }

 private:
  Norm norm_;
  const std::vector<Layer>& layers_;
  const Index width_;
  const Scratch normed_;
  Left input_;
  std::vector<Right> weights_;
  Lookahead ahead_;
};

struct ParameterSums {
  SplitSum norm;
  std::vector<SplitSum> weights, biases;
};

// One thread's backward pass.
class Backward {
 public:
  Backward(const std::vector<Layer>& layers, Matrix scale, Matrix offset, Index width, float epsilon, Arithmetic mode)
      : norm_(scale, offset, kTileRows, width, epsilon), layers_(layers), width_(width), normed_(kTileRows, width),
        d_normed_(kTileRows, width), normed_t_(width, kTileRows, mode, true),
        grad_left_(kTileRows, widest(layers), mode), grad_right_(kTileRows, widest(layers), mode) {
    for (const Layer& layer : layers)
      weights_t_.emplace_back(layer.n(), width, mode).take_transposed(layer.weights, layer.n(), width);
  }

  void run(Matrix x, Matrix d_x, Index row, Index rows, Index next_rows, ParameterSums& sums, Index part) {
    norm_.forward(x.from(row), normed_, rows);
    normed_t_.take(normed_, width_, rows);
    ahead_.clear();
    for (std::size_t l = 1; l < layers_.size(); ++l) ahead_.add(layers_[l].rows.from(row), rows, layers_[l].n());
    ahead_.add(d_x.from(row), rows, width_);
    ahead_.add(x.from(row + rows), next_rows, width_);
    ahead_.add(layers_[0].rows.from(row + rows), next_rows, layers_[0].n());
    for (std::size_t l = 0; l < layers_.size(); ++l) {
      const Matrix grad = layers_[l].rows.from(row);
      if (layers_[l].bias) sums.biases[l].part(part).add_rows(grad, rows, layers_[l].n());
      through_layer(l, grad, rows, sums.weights[l].part(part));
    }
    norm_.backward(d_normed_, d_x.from(row), rows, sums.norm.part(part));
  }

 private:
  static Index widest(const std::vector<Layer>& layers) {
    Index most = 0;
    for (const Layer& layer : layers) most = std::max(most, layer.n());
    return most;
  }

  void through_layer(std::size_t l, Matrix grad, Index rows, const Accumulator& d_weights) {
    const Index n = layers_[l].n();
    d_weights.add(normed_t_, grad_right_.take(grad, rows, n), ahead_);
    float* to = d_normed_[0];
    const Index stride = d_normed_.stride;
    product(grad_left_.borrow(grad, rows, n), weights_t_[l], ahead_, [=](Index i, Index j, Index, Vec sums) {
      store(to + i * stride + j, l ? load(to + i * stride + j) + sums : sums);
    });
  }

  Norm norm_;
  const std::vector<Layer>& layers_;
  const Index width_;
  const Scratch normed_, d_normed_;
  Left normed_t_, grad_left_;
  Right grad_right_;
  std::vector<Right> weights_t_;
  Lookahead ahead_;
};

}  // namespace

// `tensors` holds each layer's weights, bias and result.
extern "C" void project_forward(Matrix x, Matrix scale, Matrix offset, const Matrix* tensors, const Index* widths,
                                Index count, Index rows, Index width, float epsilon, Index bf16, Index threads) try {
  const std::vector<Layer> layers = layers_of(tensors, count, widths);
  Shares shares(threads, ceil_div(rows, kTileRows), operations(layers, rows, width));
  shares.run([&] {
    Forward forward(layers, scale, offset, width, epsilon, arithmetic(bf16));
    while (const Share* share = shares.take())
      for_each_tile(*share, rows, [&](Index row, Index height, Index next) { forward.run(x, row, height, next); });
  });
} OR_OUT_OF_MEMORY

// `tensors` holds each layer's weights, bias and its result's gradient; `gradients` takes those of its weights and
// bias.
extern "C" void project_backward(Matrix x, Matrix scale, Matrix offset, Matrix d_x, Matrix d_scale,
                                 Matrix d_offset, const Matrix* tensors, const Matrix* gradients, const Index* widths,
                                 Index count, Index rows, Index width, float epsilon, Index bf16, Index threads) try {
  const std::vector<Layer> layers = layers_of(tensors, count, widths);
  Shares shares(threads, ceil_div(rows, kTileRows), 2 * operations(layers, rows, width), Setup::kHeavy);
  ParameterSums sums{{shares.count(), 2, width}, {}, {}};
  for (const Layer& layer : layers) {
    sums.weights.emplace_back(shares.count(), width, layer.n());
    sums.biases.emplace_back(shares.count(), 1, layer.n());
  }
  shares.run([&] {
    Backward backward(layers, scale, offset, width, epsilon, arithmetic(bf16));
    while (const Share* share = shares.take())
      for_each_tile(*share, rows, [&](Index row, Index height, Index next) {
        backward.run(x, d_x, row, height, next, sums, share->index);
      });
  });

  Norm::write_gradients(sums.norm, d_scale, d_offset);
  for (Index l = 0; l < count; ++l) {
    sums.weights[l].write(gradients[2 * l].with_stride(widths[l]), threads);
    if (layers[l].bias) sums.biases[l].write(gradients[2 * l + 1], 1);
  }
} OR_OUT_OF_MEMORY
