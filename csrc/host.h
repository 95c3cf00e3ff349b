// Slots whose values are in host memory, where ATen's CPU kernels can work on them in place.
#pragma once

#include <ATen/core/Tensor.h>

#include "call.h"
#include "python.h"

namespace xlite {

// A CPU tensor over the memory of a slot that is not on the tape. The caller holds the GIL.
// Reads in a row get the same object, and no read after a write does, so it stands for the values.
at::Tensor twin(const Operand& operand);

// An xlite tensor that takes over the memory of a kernel's result. It copies one that has gaps or
// is shared: a few kernels return an argument, a view of one, or one tensor twice.
at::Tensor adopt(at::Tensor result, c10::DeviceIndex device);

// After a write, gives the tensor the shape and memory that the kernel has left its twin with.
void follow(const at::Tensor& tensor, const at::Tensor& twin);

// Gives slots to the tape, as twins in its dictionary `hosts`, and keeps them there for a while.
class Pinned {
 public:
  Pinned(c10::ArrayRef<Operand> operands, py::handle (*hosts)(c10::DeviceIndex));
  Pinned(const Pinned&) = delete;
  ~Pinned();

 private:
  c10::ArrayRef<Operand> operands_;
};

// Takes a slot off the tape, with this memory or none, unless it is pinned.
bool receive(Slot& slot, const std::optional<at::Tensor>& memory);

// A CPU tensor of these bytes, which keeps their owner alive.
at::Tensor borrow(uintptr_t address, int64_t nbytes, py::object owner);

// All of a CPU tensor's storage as a NumPy array, by no op that a transform could see.
py::object bytes_of(const at::Tensor& tensor);

// What `borrow` was given for the tensor's storage, or None.
py::object owner_of(const at::Tensor& tensor);

}  // namespace xlite
