// Sharing work among threads. A share depends on the sizes and the thread count alone, so results repeat exactly.
#pragma once

#include "simd.h"

// One of `parts` nearly equal stretches of [0, n).
struct Share {
  Index begin, end;
  Share(Index part, Index parts, Index n) : begin(n * part / parts), end(n * (part + 1) / parts) {}
  Index size() const { return end - begin; }
};

// How many parts to cut `tasks` into. Waking threads costs more than a job of few `operations`.
inline Index parts_for(Index threads, Index tasks, Index operations) {
  return std::max<Index>(std::min({threads, tasks, operations / 16384}), 1);
}

// Runs `work(part)` for each part, on a thread each.
template <typename Work>
void in_parallel(Index parts, Work work) {
  // Never a dynamic schedule: Paddle's OpenMP runtime lacks GCC's entry points for it.
#pragma omp parallel for schedule(static, 1) num_threads(parts) if (parts > 1)
  for (Index part = 0; part < parts; ++part) work(part);
}

// Runs `work(share)` for a share of `tasks` on each thread.
template <typename Work>
void share_out(Index threads, Index tasks, Index operations, Work work) {
  const Index parts = parts_for(threads, tasks, operations);
  in_parallel(parts, [&](Index part) { work(Share(part, parts, tasks)); });
}
