#pragma once

#include <ATen/Parallel.h>
#include <omp.h>

namespace xlite {

// Keeps ATen's kernels on this thread. OpenMP's others would spin for milliseconds afterwards, on
// the cores that a program needs.
class OneThread {
  const int threads_ = at::get_num_threads();

 public:
  // A copy of more bytes than this gains more from threads than their spinning costs.
  static constexpr size_t kMaxCopy = 1 << 24;

  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(threads_); }
};

}  // namespace xlite
