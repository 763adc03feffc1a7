// The optimizer's passes over the flat fp32 buffers.
#include <cmath>
#include <numeric>

#include "matrix.h"
#include "threads.h"

// out [1] = the L2 norm of x [n]. Short runs are summed in fp32, and the runs in fp64.
extern "C" void l2_norm(Matrix x, Matrix out, Index n, Index threads) try {
  constexpr Index kRun = 1024;
  std::vector<float> sums(ceil_div(n, kRun));
  share_out(threads, sums.size(), n / 4, [&](Share share) {
    for (Index start = share.begin * kRun; start < share.end * kRun; start += kRun) {
      Vec squares{};
      for_each_vector(1, std::min(kRun, n - start), [&](Index, Index j, Index left) {
        const Vec v = x.get(0, start + j, left);
        squares += v * v;
      });
      sums[start / kRun] = sum_lanes(squares);
    }
  });
  out.put(0, 0, 1, splat(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0))));
} OR_OUT_OF_MEMORY

// Clipping, Adam and the moving average in one pass; `Ops.adam_update` gives the formulas.
extern "C" void adam_update(Matrix weights, Matrix gradient, Matrix first, Matrix second, Matrix average, Index n,
                            float gradient_scale, float first_rate, float second_rate, float step_size,
                            float spread_scale, float epsilon, float average_rate, Index threads) try {
  share_out(threads, ceil_div(n, kLanes), n, [=](Share share) {
    const Index start = share.begin * kLanes;
    for_each_vector(1, std::min(share.end * kLanes, n) - start, [=](Index, Index offset, Index left) {
      const Index j = start + offset;
      const Vec g = gradient.get(0, j, left) * gradient_scale;
      Vec m = first.get(0, j, left), v = second.get(0, j, left), spread;
      m += (g - m) * first_rate;
      v += (g * g - v) * second_rate;
      for (Index lane = 0; lane < kLanes; ++lane) spread[lane] = std::sqrt(v[lane]);
      const Vec w = weights.get(0, j, left) - step_size * m / (spread * spread_scale + epsilon);
      first.put(0, j, left, m);
      second.put(0, j, left, v);
      weights.put(0, j, left, w);
      if (average) average.put(0, j, left, average.get(0, j, left) + (w - average.get(0, j, left)) * average_rate);
    });
  });
} OR_OUT_OF_MEMORY
