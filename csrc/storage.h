// Making tensors, and changing which storage they have or how large it is.
#pragma once

#include <ATen/core/Tensor.h>

namespace xlite {

// Deterministic mode fills new memory, with an op on the tape. This keeps it from doing so on this
// thread, for tensors that get their value in another way, which that op would come after.
class Unfilled {
  static inline thread_local int depth_ = 0;

 public:
  Unfilled() { ++depth_; }
  ~Unfilled() { --depth_; }
  static bool is_active() { return depth_ > 0; }
};

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                    c10::DeviceIndex device);

// Moves the storage to a new slot, and records a copy of the bytes that both sizes hold.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace xlite
