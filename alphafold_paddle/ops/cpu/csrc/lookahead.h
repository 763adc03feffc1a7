// Memory that a kernel will soon need. Products fetch it into cache a little at a time, behind their arithmetic.
#pragma once

#include "matrix.h"

class Lookahead {
 public:
  static constexpr Index kPiece = 128;  // bytes in one fetch: two cache lines

  struct Stream {
    std::uintptr_t address;
    Index step;
  };

  void clear() { count_ = next_ = 0; }

  // Wishes are served in order. One for a matrix that is neither dense nor narrow is ignored.
  void add(Matrix m, Index rows, Index columns) {
    if (!m || rows <= 0 || count_ == kCapacity) return;
    const Index width = columns * m.number_size(), step = m.stride * m.number_size();
    const auto address = reinterpret_cast<std::uintptr_t>(m.data);
    if (columns == m.stride) wishes_[count_++] = {{address, kPiece}, ceil_div(rows * width, kPiece)};
    else if (width <= kPiece) wishes_[count_++] = {{address, step}, rows};
  }

  // Where the next `fetches` should go. With no wish left, they go to a place that is in cache anyway.
  Stream take(Index fetches) {
    if (next_ == count_) return {reinterpret_cast<std::uintptr_t>(this), 0};
    Wish& wish = wishes_[next_];
    const Stream stream = wish.stream;
    wish.stream.address += fetches * stream.step;
    if ((wish.pieces -= fetches) <= 0) ++next_;
    return stream;
  }

 private:
  static constexpr int kCapacity = 16;
  struct Wish {
    Stream stream;
    Index pieces;
  } wishes_[kCapacity];
  int count_ = 0, next_ = 0;
};
