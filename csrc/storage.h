// Making tensors, and changing which storage they have or how large it is.
#pragma once

#include <ATen/core/Tensor.h>

namespace xlite {

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                    c10::DeviceIndex device);

// Moves the storage to a new slot, and records a copy of the bytes that both sizes hold.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace xlite
