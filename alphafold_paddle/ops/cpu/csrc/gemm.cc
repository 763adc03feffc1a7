// Batched matrix products, with the bias and the ReLU of a linear layer.
#include "product.h"
#include "threads.h"

namespace {

constexpr Index kBlockRows = 96;
constexpr Index kMostPacked = 128 * 1024;  // words of b that stay in the second-level cache while a goes by
constexpr Index kMostDepth = 1024, kDepthChunk = 128;

struct Problem {
  Matrix a, b, bias, where_positive, out;
  Index batch, m, k, n;
  bool transpose_a, transpose_b, rectify_a, batch_inside;
  Arithmetic mode;

  // One matrix of a batch whose matrices have `rows` rows.
  Matrix member(Matrix x, Index index, Index rows) const {
    return batch_inside ? x.from(index).with_stride(batch * x.stride) : x.from(index * rows);
  }
  Matrix a_at(Index index, Index row, Index depth) const {
    return transpose_a ? member(a, index, k).from(depth, row) : member(a, index, m).from(row, depth);
  }
  const Left& read_a(Left& left, Index index, Index row, Index rows, Index from, Index depth) const {
    const Matrix part = a_at(index, row, from);
    // Lines at a long stride evict each other, so only dense rows are used where they lie.
    if (rectify_a || transpose_a || batch_inside) return left.take(part, rows, depth, rectify_a);
    return left.borrow(part, rows, depth);
  }
  const Right& read_b(Right& right, Index index, Index column, Index columns, Index from, Index depth) const {
    if (transpose_b) return right.take_transposed(member(b, index, n).from(column, from), depth, columns);
    return right.take(member(b, index, k).from(from, column), depth, columns);
  }

  // What finishes and writes the sums of the block that begins at (row, column).
  auto writer(Index index, Index row, Index column) const {
    return [to = member(out, index, m).from(row, column), sign = member(where_positive, index, m).from(row, column),
            bias = bias.from(0, column)](Index i, Index j, Index left, Vec sums) {
      if (bias) sums += bias.get(0, j, left);
      if (sign) sums = sign.get(i, j, left) > 0.0f ? sums : Vec{};
      to.put(i, j, left, sums);
    };
  }
};

// A thread packs some columns of b once, and runs blocks of a's rows past them.
void with_short_depth(const Problem& p, Index threads) {
  const Index down = ceil_div(p.m, kBlockRows), rows = std::min(p.m, kBlockRows);
  Index across = ceil_div(p.n, std::max(kMostPacked / p.k, kPanel));
  across = std::max(across, ceil_div(threads, p.batch * down));
  const Index columns = round_up(ceil_div(p.n, across), kPanel);
  across = ceil_div(p.n, columns);

  share_out(threads, p.batch * across * down, p.batch * p.m * p.n * p.k / 32, [&](Share share) {
    Left a(rows, p.k, p.mode, p.transpose_a);
    Right b(p.k, std::min(columns, p.n), p.mode);
    Lookahead ahead;
    for (Index task = share.begin; task < share.end; ++task) {
      const Index index = task / down / across, column = task / down % across * columns, row = task % down * rows;
      const Index height = std::min(rows, p.m - row), width = std::min(columns, p.n - column);
      if (task == share.begin || row == 0) p.read_b(b, index, column, width, 0, p.k);
      ahead.clear();
      if (const Index next = std::min(rows, p.m - row - rows); next > 0) {
        if (!p.transpose_a) ahead.add(p.a_at(index, row + rows, 0), next, p.k);
        for (Matrix x : {p.where_positive, p.out}) ahead.add(p.member(x, index, p.m).from(row + rows), next, width);
      }
      product(p.read_a(a, index, row, height, 0, p.k), b, ahead, p.writer(index, row, column));
    }
  });
}

// As in a weight's gradient, the result is small and the depth long: each thread sums over a share of it.
void with_long_depth(const Problem& p, Index threads) {
  const Index chunks = ceil_div(p.k, kDepthChunk), parts = parts_for(threads, chunks / 4, p.m * p.n * p.k / 32);
  std::vector<std::unique_ptr<Accumulator>> sums(parts);
  in_parallel(parts, [&](Index part) {
    Left a(p.m, kDepthChunk, p.mode, p.transpose_a);
    Right b(kDepthChunk, p.n, p.mode);
    Lookahead ahead;
    sums[part] = std::make_unique<Accumulator>(p.m, p.n);
    const Share share(part, parts, chunks);
    for (Index from = share.begin * kDepthChunk; from < share.end * kDepthChunk; from += kDepthChunk) {
      const Index depth = std::min(kDepthChunk, p.k - from), next = std::min(kDepthChunk, p.k - from - depth);
      ahead.clear();
      if (p.transpose_a) ahead.add(p.a_at(0, 0, from + depth), next, p.m);
      if (!p.transpose_b) ahead.add(p.member(p.b, 0, p.k).from(from + depth), next, p.n);
      sums[part]->add(p.read_a(a, 0, 0, p.m, from, depth), p.read_b(b, 0, 0, p.n, from, depth), ahead);
    }
  });
  share_out(threads, p.m, parts * p.m * p.n, [&](Share share) {
    const auto write = p.writer(0, share.begin, 0);
    for_each_vector(share.size(), p.n, [&](Index i, Index j, Index left) {
      Vec total{};
      for (const auto& partial : sums) total += partial->get(share.begin + i, j);
      write(i, j, left, total);
    });
  });
}

}  // namespace

// out [batch, m, n] = a [batch, m, k] b [batch, k, n] + bias [n], zeroed where `where_positive` is not.
// A transposed operand has its last two axes exchanged. With rectify_a, relu(a) takes the place of a.
// With batch_inside, every tensor has the batch as its second axis.
extern "C" void gemm(Matrix a, Matrix b, Matrix bias, Matrix where_positive, Matrix out, Index batch, Index m, Index k,
                     Index n, Index transpose_a, Index transpose_b, Index rectify_a, Index batch_inside, Index bf16,
                     Index threads) {
  const Problem p{a.with_stride(transpose_a ? m : k), b.with_stride(transpose_b ? k : n), bias,
                  where_positive.with_stride(n), out.with_stride(n), batch, m, k, n,
                  transpose_a != 0, transpose_b != 0, rectify_a != 0, batch_inside != 0, arithmetic(bf16)};
  if (k <= kMostDepth || batch > 1 || m * n > 8 * kMostPacked || k < std::max(m, n))
    with_short_depth(p, threads);
  else
    with_long_depth(p, threads);
}

// out [width] = the sum of the rows of x [rows, width]: the gradient of a bias.
extern "C" void column_sums(Matrix x, Matrix out, Index rows, Index width, Index threads) {
  const Index parts = parts_for(threads, rows, rows * width / 4);
  const Scratch sums(parts, width);
  in_parallel(parts, [&](Index part) {
    const Share share(part, parts, rows);
    const Matrix mine = x.with_stride(width).from(share.begin);
    for_each_vector(share.size(), width, [=, sum = sums[part]](Index i, Index j, Index left) {
      add_to(sum + j, mine.get(i, j, left));
    });
  });
  for_each_vector(parts - 1, width, [&](Index i, Index j, Index) { add_to(sums[0] + j, load(sums[i + 1] + j)); });
  copy(sums, out, 1, width);
}
