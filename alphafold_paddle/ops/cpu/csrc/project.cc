// Layer norm, then several linear layers that read its result, a tile of rows at a time. The normalised rows never
// leave the cache, and the backward pass needs only x [rows, width].
#include "norm.h"
#include "product.h"
#include "threads.h"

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

// One thread's share of the backward pass, and its part of the parameters' gradients.
class Backward {
 public:
  Backward(const std::vector<Layer>& layers, Matrix scale, Matrix offset, Index width, float epsilon, Arithmetic mode)
      : norm(scale, offset, kTileRows, width, epsilon), layers_(layers), width_(width), normed_(kTileRows, width),
        d_normed_(kTileRows, width), normed_t_(width, kTileRows, mode, true),
        grad_left_(kTileRows, widest(layers), mode), grad_right_(kTileRows, widest(layers), mode) {
    for (const Layer& layer : layers) {
      weights_t_.emplace_back(layer.n(), width, mode).take_transposed(layer.weights, layer.n(), width);
      d_weights.emplace_back(width, layer.n());
      d_bias.emplace_back(1, layer.n());
    }
  }

  void run(Matrix x, Matrix d_x, Index row, Index rows, Index next_rows) {
    norm.forward(x.from(row), normed_, rows);
    normed_t_.borrow(normed_, width_, rows);
    for (std::size_t l = 0; l < layers_.size(); ++l) {
      ahead_.clear();
      if (l + 1 < layers_.size()) {
        ahead_.add(layers_[l + 1].rows.from(row), rows, layers_[l + 1].n());
      } else {
        ahead_.add(d_x.from(row), rows, width_);
        ahead_.add(x.from(row + rows), next_rows, width_);
        ahead_.add(layers_[0].rows.from(row + rows), next_rows, layers_[0].n());
      }
      through_layer(l, layers_[l].rows.from(row), rows);
    }
    norm.backward(d_normed_, d_x.from(row), rows);
  }

  Norm norm;
  std::vector<Accumulator> d_weights;
  std::vector<Scratch> d_bias;

 private:
  static Index widest(const std::vector<Layer>& layers) {
    Index most = 0;
    for (const Layer& layer : layers) most = std::max(most, layer.n());
    return most;
  }

  void through_layer(std::size_t l, Matrix grad, Index rows) {
    const Index n = layers_[l].n();
    if (layers_[l].bias)
      for_each_vector(rows, n, [=, sum = d_bias[l][0]](Index i, Index j, Index left) {
        add_to(sum + j, grad.get(i, j, left));
      });
    d_weights[l].add(normed_t_, grad_right_.take(grad, rows, n), ahead_);
    product(grad_left_.borrow(grad, rows, n), weights_t_[l], ahead_, [l, to = d_normed_[0], stride = d_normed_.stride](Index i, Index j, Index, Vec sums) {
      store(to + i * stride + j, l ? load(to + i * stride + j) + sums : sums);
    });
  }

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
                                Index count, Index rows, Index width, float epsilon, Index bf16, Index threads) {
  const std::vector<Layer> layers = layers_of(tensors, count, widths);
  share_out(threads, rows, operations(layers, rows, width), [&](Share share) {
    Norm norm(scale, offset, kTileRows, width, epsilon);
    const Scratch normed(kTileRows, width);
    Left input(kTileRows, width, arithmetic(bf16));
    std::vector<Right> weights;
    for (const Layer& layer : layers)
      weights.emplace_back(width, layer.n(), arithmetic(bf16)).take(layer.weights, width, layer.n());

    Lookahead ahead;
    for (Index row = share.begin; row < share.end; row += kTileRows) {
      const Index height = std::min(kTileRows, share.end - row), next = std::min(kTileRows, share.end - row - height);
      norm.forward(x.from(row), normed, height);
      input.borrow(normed, height, width);
      for (Index l = 0; l < count; ++l) {
        ahead.clear();
        if (l + 1 < count) {
          ahead.add(layers[l + 1].rows.from(row), height, layers[l + 1].n());
        } else {
          ahead.add(x.from(row + height), next, width);
          ahead.add(layers[0].rows.from(row + height), next, layers[0].n());
        }
        const Matrix bias = layers[l].bias, out = layers[l].rows.from(row);
        product(input, weights[l], ahead, [=](Index i, Index j, Index left, Vec sums) {
          out.put(i, j, left, bias ? sums + bias.get(0, j, left) : sums);
        });
      }
    }
  });
}

// `tensors` holds each layer's weights, bias and its result's gradient; `gradients` takes those of its weights and
// bias.
extern "C" void project_backward(Matrix x, Matrix scale, Matrix offset, Matrix d_x, Matrix d_scale,
                                 Matrix d_offset, const Matrix* tensors, const Matrix* gradients, const Index* widths,
                                 Index count, Index rows, Index width, float epsilon, Index bf16, Index threads) {
  const std::vector<Layer> layers = layers_of(tensors, count, widths);
  const Index parts = parts_for(threads, ceil_div(rows, kTileRows), operations(layers, rows, width));
  std::vector<std::unique_ptr<Backward>> workers(parts);
  in_parallel(parts, [&](Index part) {
    workers[part] = std::make_unique<Backward>(layers, scale, offset, width, epsilon, arithmetic(bf16));
    const Share share(part, parts, rows);
    for (Index row = share.begin; row < share.end; row += kTileRows) {
      const Index height = std::min(kTileRows, share.end - row);
      workers[part]->run(x, d_x, row, height, std::min(kTileRows, share.end - row - height));
    }
  });

  const Backward& total = *workers[0];
  share_out(parts, count, operations(layers, rows, width), [&](Share share) {
    for (Index l = share.begin; l < share.end; ++l) {
      for (Index part = 1; part < parts; ++part) {
        total.d_weights[l] += workers[part]->d_weights[l];
        total.d_bias[l] += workers[part]->d_bias[l];
      }
      total.d_weights[l].write(gradients[2 * l].with_stride(widths[l]), width, widths[l]);
      if (layers[l].bias) copy(total.d_bias[l], gradients[2 * l + 1], 1, widths[l]);
    }
  });
  for (Index part = 1; part < parts; ++part) total.norm += workers[part]->norm;
  total.norm.write_gradients(d_scale, d_offset);
}
