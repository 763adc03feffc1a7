// Vectors of floats as wide as the target allows, through the vector extensions of GCC and Clang.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index whole_vectors(Index n) { return ceil_div(n, kLanes) * kLanes; }

inline Vec splat(float x) { return x - Vec{}; }

inline Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

inline void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

inline float sum_lanes(Vec v) {
  float sum = 0;
  for (Index i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

inline float max_lanes(Vec v) {
  float most = v[0];
  for (Index i = 1; i < kLanes; ++i) most = std::max(most, v[i]);
  return most;
}

// e^x to 2e-7 for x <= 0. It is exactly 0 below -70, which keeps slow denormals out of later products.
// NaN stays NaN.
inline Vec exp_negative(Vec x) {
  const float shifter = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + shifter, n = shifted - shifter;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
  Vec series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const Vec two_to_n = (Vec)((((IntVec)shifted + 127) & 0xff) << 23);
  return x < -70.0f ? Vec{} : series * two_to_n;
}

inline Vec sigmoid(Vec x) {
  const Vec e = exp_negative(x > 0.0f ? -x : x);
  return (x > 0.0f ? splat(1) : e) / (1.0f + e);
}
