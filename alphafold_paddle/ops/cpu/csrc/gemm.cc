// Batched matrix products with fp32 or bf16 operands, always summed in fp32.
#include "tile.h"

namespace {

// A block of each operand and of the result fit the second-level cache together.
constexpr Index kBlockRows = 144, kBlockDepth = 128, kBlockColumns = 256;

struct Problem {
  Buffer a, b, bias, where_positive, out;
  Index m, k, n;
  bool transpose_a, rectify_a, bf16;
};

struct Block {
  Index batch, row, rows, column, columns;
};

// One thread's copies of the operands.
class Worker {
 public:
  Worker(const Problem& p, Index rows, Index columns)
      : p_(p),
        depth_(std::min(p.k, kBlockDepth)),
        a_(p.transpose_a ? depth_ : rows, p.transpose_a ? rows : depth_),
        b_(depth_, columns),
        extras_(2, columns),
        sums(rows, columns) {}

  // Leaves the block's sum over `range` of the inner axis in `sums`.
  void multiply(const Block& block, Part range) const {
    for (Index k = range.begin; k < range.end; k += depth_) {
      const Index depth = std::min(depth_, range.end - k);
      read_a(block, k, depth);
      for (Index i = 0; i < depth; ++i)
        p_.b.read_operand((block.batch * p_.k + k + i) * p_.n + block.column, block.columns, b_[i], p_.bf16);
      product(block.rows, depth, block.columns, p_.transpose_a ? transposed(a_) : as_is(a_), b_, sums,
              k == range.begin ? Into::kOverwrite : Into::kAdd);
    }
  }

  // Adds the bias, applies the ReLU's gradient, and writes the block out.
  void finish(const Block& block) const {
    float *bias = extras_[0], *sign = extras_[1];
    if (p_.bias) p_.bias.read(block.column, block.columns, bias);
    for (Index i = 0; i < block.rows; ++i) {
      const Index at = (block.batch * p_.m + block.row + i) * p_.n + block.column;
      float* row = sums[i];
      if (p_.bias)
        for (Index j = 0; j < block.columns; j += kLanes) store(row + j, load(row + j) + load(bias + j));
      if (p_.where_positive) {
        p_.where_positive.read(at, block.columns, sign);
        for (Index j = 0; j < block.columns; j += kLanes) store(row + j, load(sign + j) > 0.0f ? load(row + j) : Vec{});
      }
      p_.out.write(at, block.columns, row);
    }
  }

 private:
  void read_a(const Block& block, Index k, Index depth) const {
    const Index lines = p_.transpose_a ? depth : block.rows, length = p_.transpose_a ? block.rows : depth;
    const Index first = p_.transpose_a ? k * p_.m + block.row : block.row * p_.k + k;
    for (Index i = 0; i < lines; ++i) {
      float* line = a_[i];
      p_.a.read_operand(block.batch * p_.m * p_.k + first + i * (p_.transpose_a ? p_.m : p_.k), length, line, p_.bf16);
      if (p_.rectify_a)
        for (Index j = 0; j < length; j += kLanes) store(line + j, load(line + j) < 0.0f ? Vec{} : load(line + j));
    }
  }

  const Problem& p_;
  const Index depth_;
  const Scratch a_, b_, extras_;

 public:
  const Scratch sums;
};

}  // namespace

// out [batch, m, n] = a [batch, m, k] b [batch, k, n] + bias [n], zeroed where `where_positive` is not.
// With transpose_a, a is stored as [batch, k, m]. With rectify_a, relu(a) takes its place.
extern "C" void gemm(Buffer a, Buffer b, Buffer bias, Buffer where_positive, Buffer out, Index batch, Index m,
                     Index k, Index n, Index transpose_a, Index rectify_a, Index bf16, Index threads) {
  const Problem problem{a, b, bias, where_positive, out, m, k, n, transpose_a != 0, rectify_a != 0, bf16 != 0};
  const Index rows = ceil_div(ceil_div(m, ceil_div(m, kBlockRows)), tile::kRows) * tile::kRows;
  const Index columns = std::min(n, kBlockColumns);
  const Index down = ceil_div(m, rows), across = ceil_div(n, columns), blocks = batch * down * across;
  const auto block_at = [&](Index index) {
    const Index row = index / across % down * rows, column = index % across * columns;
    return Block{index / (across * down), row, std::min(rows, m - row), column, std::min(columns, n - column)};
  };

  // A weight's gradient has few blocks and a long inner axis: share that axis out as well.
  const Index parts = std::clamp<Index>(std::min(32 / blocks, k / 1024), 1, 32);
  const Scratch partial(parts > 1 ? blocks * parts * rows : 0, columns);

#pragma omp parallel num_threads(team(threads, batch * m * n * k / 64))
  {
    const Worker worker(problem, rows, columns);
    const Index size = rows * worker.sums.stride;
    // Never a dynamic schedule: Paddle's OpenMP runtime lacks GCC's entry points for it.
#pragma omp for schedule(static, 1)
    for (Index task = 0; task < blocks * parts; ++task) {
      const Block block = block_at(task / parts);
      worker.multiply(block, Part(task % parts, parts, k));
      if (parts == 1) worker.finish(block);
      else std::copy_n(worker.sums[0], size, partial[task * rows]);
    }
#pragma omp for
    for (Index index = 0; index < (parts > 1 ? blocks : 0); ++index) {
      worker.sums.clear();
      for (Index task = index * parts; task < (index + 1) * parts; ++task)
        for (Index i = 0; i < size; ++i) worker.sums[0][i] += partial[task * rows][i];
      worker.finish(block_at(index));
    }
  }
}

// out [width] = the sum of the rows of x [rows, width]: the gradient of a bias.
extern "C" void column_sums(Buffer x, Buffer out, Index rows, Index width, Index threads) {
  const Index parts = parts_for(rows);
  const Scratch sums(parts, width);
#pragma omp parallel for num_threads(team(threads, rows * width))
  for (Index part = 0; part < parts; ++part) {
    const Scratch row(1, width);
    const Part range(part, parts, rows);
    for (Index i = range.begin; i < range.end; ++i) {
      x.read(i * width, width, row[0]);
      for (Index j = 0; j < width; j += kLanes) store(sums[part] + j, load(sums[part] + j) + load(row[0] + j));
    }
  }
  sums.fold(parts, 1);
  out.write(0, width, sums[0]);
}
