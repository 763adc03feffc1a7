// Gated attention with a pair bias and a key mask. Only the logits of a few queries exist at a time, in
// cache; the backward pass computes them again.
//
// q [B, Q, H, c]; k [B, K, H, c]; v [B, K, H, c_v]; mask [B, K]; bias [H, Q, K]; gate, out [B, Q, H, c_v].
#include <cmath>
#include <limits>

#include "tile.h"

namespace {

constexpr Index kQueryBlock = 48;
constexpr float kMaskedLogit = -1e9f;

struct Problem {
  Buffer q, k, v, mask, bias, gate;
  Index batch, queries, heads, c, keys, c_v;
  bool bf16;

  // Where one head of one position begins, in a tensor [B, length, H, width].
  Index at(Index b, Index position, Index length, Index h, Index width) const {
    return ((b * length + position) * heads + h) * width;
  }
  Index work() const { return batch * heads * queries * keys; }
};

void transpose(const Scratch& from, Index rows, Index columns, const Scratch& to) {
  for (Index i = 0; i < rows; ++i)
    for (Index j = 0; j < columns; ++j) to[j][i] = from[i][j];
}

// One head of one row of the batch: its keys and values, and the current block of queries.
class Head {
 public:
  explicit Head(const Problem& problem)
      : p(problem),
        block(std::min(p.queries, kQueryBlock)),
        scale(1 / std::sqrt(static_cast<float>(p.c))),
        q(block, p.c), k(p.keys, p.c), k_t(p.c, p.keys), v(p.keys, p.c_v),
        weights(block, p.keys), out(block, p.c_v), gate(block, p.c_v), keys_(3, p.keys) {
    // Masked keys share the weight when there is no other; the lanes past the last key never get any.
    std::fill_n(keys_[kStandIn], whole_vectors(p.keys), -std::numeric_limits<float>::infinity());
    std::fill_n(keys_[kStandIn], p.keys, kMaskedLogit);
  }

  void read_keys(Index b, Index h) const {
    for (Index j = 0; j < p.keys; ++j) {
      p.k.read_operand(p.at(b, j, p.keys, h, p.c), p.c, k[j], p.bf16);
      p.v.read_operand(p.at(b, j, p.keys, h, p.c_v), p.c_v, v[j], p.bf16);
    }
    transpose(k, p.keys, p.c, k_t);
    p.mask.read(b * p.keys, p.keys, keys_[kMask]);
  }

  // Fills `weights`, `out` (not yet gated) and `gate` (after the sigmoid) for `count` queries from `first`.
  void attend(Index b, Index h, Index first, Index count) const {
    for (Index i = 0; i < count; ++i) p.q.read_operand(p.at(b, first + i, p.queries, h, p.c), p.c, q[i], p.bf16);
    product(count, p.c, p.keys, as_is(q), k_t, weights);
    for (Index i = 0; i < count; ++i) {
      if (p.bias) p.bias.read((h * p.queries + first + i) * p.keys, p.keys, keys_[kBias]);
      softmax(weights[i]);
      if (p.gate) p.gate.read(p.at(b, first + i, p.queries, h, p.c_v), p.c_v, gate[i]);
      for (Index j = 0; j < p.c_v; j += kLanes) store(gate[i] + j, p.gate ? sigmoid(load(gate[i] + j)) : splat(1));
    }
    product(count, p.keys, p.c_v, as_is(weights), v, out);
  }

  IntVec is_kept(Index j) const { return load(keys_[kMask] + j) > 0.0f; }

  const Problem p;
  const Index block;
  const float scale;
  const Scratch q, k, k_t, v, weights, out, gate;

 private:
  enum { kMask, kStandIn, kBias };

  void softmax(float* row) const {
    const Index keys = p.keys;
    const float *mask = keys_[kMask], *stand_in = keys_[kStandIn], *bias = keys_[kBias], factor = scale;
    Vec most = splat(-std::numeric_limits<float>::infinity()), sum{};
    for (Index j = 0; j < keys; j += kLanes) {
      const Vec logits = load(mask + j) > 0.0f ? load(row + j) * factor + load(bias + j) : load(stand_in + j);
      store(row + j, logits);
      most = logits > most ? logits : most;
    }
    const float top = max_lanes(most);
    for (Index j = 0; j < keys; j += kLanes) {
      const Vec e = exp_negative(load(row + j) - top);
      store(row + j, e);
      sum += e;
    }
    const float inverse = 1 / sum_lanes(sum);
    for (Index j = 0; j < keys; j += kLanes) store(row + j, load(row + j) * inverse);
    if (p.bf16) round_to_bf16(row, whole_vectors(keys));
  }

  const Scratch keys_;
};

struct Gradients {
  Buffer out, q, k, v, gate;
};

class HeadBackward : Head {
 public:
  HeadBackward(const Problem& problem, const Gradients& gradients)
      : Head(problem), d_(gradients), v_t_(p.c_v, p.keys), d_out_(block, p.c_v), d_logits_(block, p.keys),
        d_q_(block, p.c), d_k_(p.keys, p.c), d_v_(p.keys, p.c_v) {}

  // Writes the head's gradients, and adds that of its bias to the rows of `d_bias` from `bias_row` on.
  void run(Index b, Index h, const Scratch& d_bias, Index bias_row) const {
    read_keys(b, h);
    transpose(v, p.keys, p.c_v, v_t_);
    for (Index first = 0; first < p.queries; first += block) {
      const Index count = std::min(block, p.queries - first);
      const Into into = first == 0 ? Into::kOverwrite : Into::kAdd;
      attend(b, h, first, count);
      for (Index i = 0; i < count; ++i) through_gate(i, p.at(b, first + i, p.queries, h, p.c_v));
      product(p.keys, count, p.c_v, transposed(weights), d_out_, d_v_, into);
      product(count, p.c_v, p.keys, as_is(d_out_), v_t_, d_logits_);
      for (Index i = 0; i < count; ++i) through_softmax(i, p.bias ? d_bias[bias_row + first + i] : nullptr);
      product(p.keys, count, p.c, transposed(d_logits_), q, d_k_, into);
      product(count, p.keys, p.c, as_is(d_logits_), k, d_q_);
      for (Index i = 0; i < count; ++i) d_.q.write(p.at(b, first + i, p.queries, h, p.c), p.c, d_q_[i]);
    }
    for (Index j = 0; j < p.keys; ++j) {
      d_.k.write(p.at(b, j, p.keys, h, p.c), p.c, d_k_[j]);
      d_.v.write(p.at(b, j, p.keys, h, p.c_v), p.c_v, d_v_[j]);
    }
  }

 private:
  void through_gate(Index i, Index at) const {
    d_.out.read(at, p.c_v, d_out_[i]);
    for (Index j = 0; j < p.c_v; j += kLanes) {
      const Vec open = load(gate[i] + j), d_out = load(d_out_[i] + j) * open;
      store(d_out_[i] + j, d_out);
      store(out[i] + j, d_out * load(out[i] + j) * (1.0f - open));
    }
    if (p.gate) d_.gate.write(at, p.c_v, out[i]);
    if (p.bf16) round_to_bf16(d_out_[i], p.c_v);
  }

  // From the gradient of a query's weights to that of its q k^T, in place.
  void through_softmax(Index i, float* d_bias) const {
    const Index keys = p.keys;
    float *row = d_logits_[i], *weight = weights[i];
    Vec weighted{}, total{};
    for (Index j = 0; j < keys; j += kLanes) {
      weighted += load(weight + j) * load(row + j);
      total += load(weight + j);
    }
    // Rounded weights do not quite sum to 1; dividing keeps the row's gradients summing to 0.
    const float mean = sum_lanes(weighted) / sum_lanes(total), factor = scale;
    for (Index j = 0; j < keys; j += kLanes) {
      const Vec d_logits = is_kept(j) ? load(weight + j) * (load(row + j) - mean) : Vec{};
      if (d_bias) store(d_bias + j, load(d_bias + j) + d_logits);
      store(row + j, d_logits * factor);
    }
    if (p.bf16) round_to_bf16(row, whole_vectors(keys));
  }

  const Gradients d_;
  const Scratch v_t_, d_out_, d_logits_, d_q_, d_k_, d_v_;
};

}  // namespace

extern "C" void attention_forward(Buffer q, Buffer k, Buffer v, Buffer mask, Buffer bias, Buffer gate, Buffer out,
                                  Index batch, Index queries, Index heads, Index c, Index keys, Index c_v,
                                  Index bf16, Index threads) {
  const Problem p{q, k, v, mask, bias, gate, batch, queries, heads, c, keys, c_v, bf16 != 0};
#pragma omp parallel num_threads(team(threads, 4 * p.work()))
  {
    const Head head(p);
#pragma omp for
    for (Index task = 0; task < batch * heads; ++task) {
      const Index b = task / heads, h = task % heads;
      head.read_keys(b, h);
      for (Index first = 0; first < queries; first += head.block) {
        const Index count = std::min(head.block, queries - first);
        head.attend(b, h, first, count);
        for (Index i = 0; i < count; ++i) {
          float* row = head.out[i];
          for (Index j = 0; j < c_v; j += kLanes) store(row + j, load(row + j) * load(head.gate[i] + j));
          out.write(p.at(b, first + i, queries, h, c_v), c_v, row);
        }
      }
    }
  }
}

extern "C" void attention_backward(Buffer q, Buffer k, Buffer v, Buffer mask, Buffer bias, Buffer gate,
                                   Buffer grad, Buffer d_q, Buffer d_k, Buffer d_v, Buffer d_bias, Buffer d_gate,
                                   Index batch, Index queries, Index heads, Index c, Index keys, Index c_v,
                                   Index bf16, Index threads) {
  const Problem p{q, k, v, mask, bias, gate, batch, queries, heads, c, keys, c_v, bf16 != 0};
  // The bias is shared by the whole batch, so each part of the batch sums into a copy of its own.
  const Index parts = std::clamp<Index>(32 / heads, 1, batch), bias_rows = bias ? heads * queries : 0;
  const Scratch bias_sums(parts * bias_rows, keys);
#pragma omp parallel num_threads(team(threads, 8 * p.work()))
  {
    const HeadBackward head(p, {grad, d_q, d_k, d_v, d_gate});
#pragma omp for
    for (Index task = 0; task < parts * heads; ++task) {
      const Part range(task / heads, parts, batch);
      for (Index b = range.begin; b < range.end; ++b) head.run(b, task % heads, bias_sums, task * queries);
    }
  }
  bias_sums.fold(parts, bias_rows);
  for (Index row = 0; row < bias_rows; ++row) d_bias.write(row * keys, keys, bias_sums[row]);
}
