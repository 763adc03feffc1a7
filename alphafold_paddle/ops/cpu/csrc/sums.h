// Long sums, such as a weight's gradient, to which each share of the work adds a part.
#pragma once

#include "product.h"
#include "threads.h"

// A matrix that starts at zero. It lies in the order in which `product` visits it.
class Accumulator {
 public:
  Accumulator(Index rows, Index columns)
      : rows_(rows), sums_(rows * ceil_div(columns, kPanel), Stride{std::min(kPanel, round_up(columns, kLanes))}) {}

  float* at(Index row, std::uint64_t column) const { return sums_[column / kPanel * rows_ + row] + column % kPanel; }
  void clear() { sums_.clear(); }

  void add(const Left& a, const Right& b, Lookahead& ahead) const {
    product(a, b, ahead, [&](Index i, Index j, Index, Vec sums) { add_to(at(i, j), sums); });
  }

  // Adds every row of `m` to the first.
  void add_rows(Matrix m, Index rows, Index columns) const {
    for_each_vector(rows, columns, [&](Index i, Index j, Index left) { add_to(at(0, j), m.get(i, j, left)); });
  }

  void write(Matrix to, Index rows, Index columns) const {
    for_each_vector(rows, columns, [&](Index i, Index j, Index left) { to.put(i, j, left, load(at(i, j))); });
  }

 private:
  Index rows_;
  Scratch sums_;
};

class SplitSum {
 public:
  SplitSum(Index parts, Index rows, Index columns) : rows_(rows), columns_(columns), parts_(parts) {}

  // Made on first use, and so by the thread that will use it.
  Accumulator& part(Index index) {
    if (!parts_[index]) parts_[index] = std::make_unique<Accumulator>(rows_, columns_);
    return *parts_[index];
  }

  // Calls `emit(row, column, left, total)` for each vector. The parts are always added in the same order.
  template <typename Emit>
  void add_up(Index threads, Emit emit) const {
    share_out(threads, rows_, parts_.size() * rows_ * columns_ / 2, [&](Share share) {
      for (Index first = 0; first < columns_; first += kPanel) {
        for_each_vector(share.size(), std::min(kPanel, columns_ - first), [&](Index i, Index j, Index left) {
          Vec total{};
          for (const auto& part : parts_) total += load(part->at(share.begin + i, first + j));
          emit(share.begin + i, first + j, left, total);
        });
      }
    });
  }

  void write(Matrix to, Index threads) const {
    add_up(threads, [=](Index i, Index j, Index left, Vec total) { to.put(i, j, left, total); });
  }

 private:
  Index rows_, columns_;
  std::vector<std::unique_ptr<Accumulator>> parts_;
};
