// Tensors as the kernels see them, and the fp32 scratch memory in which all arithmetic is done.
#pragma once

#include <memory>
#include <new>

#include "simd.h"

// The bits of the nearest bf16 (ties to even), in the upper half of a float's. NaN stays NaN.
inline std::uint32_t bf16_bits(float x) {
  std::uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) & 0xffff0000;
}

inline float from_bits(std::uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

inline void round_to_bf16(float* x, Index n) {
  for (Index i = 0; i < n; ++i) x[i] = from_bits(bf16_bits(x[i]));
}

// A contiguous fp32 or bf16 tensor, or an absent one.
struct Buffer {
  void* data;
  Index is_bf16;

  explicit operator bool() const { return data != nullptr; }

  void read(Index at, Index n, float* __restrict to) const {
    if (is_bf16) {
      const std::uint16_t* from = static_cast<const std::uint16_t*>(data) + at;
      for (Index i = 0; i < n; ++i) to[i] = from_bits(std::uint32_t{from[i]} << 16);
    } else {
      std::memcpy(to, static_cast<const float*>(data) + at, 4 * n);
    }
  }

  // Reads the operand of a product, which is rounded if the product is to be a bf16 one.
  void read_operand(Index at, Index n, float* to, bool bf16) const {
    read(at, n, to);
    if (bf16 && !is_bf16) round_to_bf16(to, n);
  }

  void write(Index at, Index n, const float* __restrict from) const {
    if (is_bf16) {
      std::uint16_t* to = static_cast<std::uint16_t*>(data) + at;
      for (Index i = 0; i < n; ++i) to[i] = bf16_bits(from[i]) >> 16;
    } else {
      std::memcpy(static_cast<float*>(data) + at, from, 4 * n);
    }
  }
};

// A zeroed fp32 matrix whose rows are whole vectors long and begin on cache lines.
class Scratch {
 public:
  const Index stride;

  // An odd number of lines to a row spreads a column over all of the cache's sets.
  Scratch(Index rows, Index columns)
      : stride((ceil_div(columns, kLine) | 1) * kLine), size_(rows * stride), memory_(new float[size_ + kLine]) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory_.get());
    data_ = memory_.get() + (-address % (4 * kLine)) / 4;
    clear();
  }

  float* operator[](Index row) const { return data_ + row * stride; }
  void clear() const { std::memset(data_, 0, 4 * size_); }

  // Adds up `parts` stacked matrices of `rows` rows into the first, always in the same order.
  void fold(Index parts, Index rows) const {
    for (Index part = 1; part < parts; ++part)
      for (Index i = 0; i < rows * stride; ++i) data_[i] += data_[part * rows * stride + i];
  }

 private:
  static constexpr Index kLine = 16;
  Index size_;
  std::unique_ptr<float[]> memory_;
  float* data_;
};

// One of `parts` nearly equal stretches of [0, n). Sums are cut into parts by size alone, never by the
// number of threads, so that the threads cannot change a result.
struct Part {
  Index begin, end;
  Part(Index part, Index parts, Index n) : begin(n * part / parts), end(n * (part + 1) / parts) {}
};

inline Index parts_for(Index rows) { return std::clamp<Index>(rows / 256, 1, 64); }

// Waking threads costs more than a small job.
inline int team(Index threads, Index elements) { return elements < 32768 ? 1 : static_cast<int>(threads); }
