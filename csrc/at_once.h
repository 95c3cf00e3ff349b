// Runs a call at once with ATen's CPU kernel, when the tape says so. This is the first tier.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_set>

#include "call.h"
#include "python.h"

namespace xlite {

// The fields of backends.portable.HostKernel.
struct HostKernel {
  py::object function;  // In place of the op's own kernel, unless it is None.
  // By an argument's dtype, or `Undefined` for any call: how large one must be for the function.
  std::unordered_map<at::ScalarType, size_t> min_bytes;
  // The keys for which the function has given NotImplemented. The GIL guards them.
  mutable std::unordered_set<size_t> plain;
  bool undone;  // Whether what a smaller call has written is put back if it fails.
  bool reads;   // Whether the host learns something of the operands' values.
};

// The attributes of a device's graph.tape.Tape that the kernel uses.
struct Tape {
  py::object runs_now, note_read, collect, lend, hosts;
  py::list entries;
  bool interprets;
  std::atomic<int64_t> tensors_written{0}, bytes_written{0};
};

// The caller holds the GIL, here and below.
Tape& tape_of(c10::DeviceIndex device);

py::handle hosts_of(c10::DeviceIndex device);

void forget_tapes();

// Takes the operands off the tape, unless that refuses.
bool bring_to_host(const Call& call);

// A call whose operands are all off the tape.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, const HostKernel& kernel, const Call& call,
           c10::ArrayRef<c10::IValue> arguments);

  // Needs no GIL. `aliases` names the argument that each result is, if any. Gives false if the
  // kernel's function declines.
  bool run(c10::ArrayRef<std::optional<size_t>> aliases,
           c10::SmallVectorImpl<c10::IValue>& results);

 private:
  c10::IValue on_host(const c10::IValue& argument);
  c10::IValue on_device(c10::IValue result);
  void call_aten();
  bool call_function();
  void count(const at::Tensor& written, bool whole);

  const c10::OperatorHandle& op_;
  const HostKernel& kernel_;
  const Call& call_;
  c10::ArrayRef<c10::IValue> arguments_;
  Tape& tape_;
  py::handle function_;
  bool undone_ = false;
  torch::jit::Stack stack_;
  c10::SmallVector<at::Tensor, 8> twins_;  // One for each operand.
};

}  // namespace xlite
