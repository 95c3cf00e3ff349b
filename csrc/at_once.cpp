#include "at_once.h"

#include <ATen/MemoryOverlap.h>
#include <torch/csrc/utils/pybind.h>

#include "clean_state.h"
#include "conversion.h"
#include "generator.h"
#include "guard.h"
#include "host.h"

namespace xlite {
namespace {

constexpr size_t kMaxPlain = 1 << 12;

// Leaked, because Python objects cannot be freed after Python has ended.
std::array<Tape*, kMaxDevices> tapes{};

// Whether an argument is large enough for the kernel's function, if the dtypes call for that.
std::optional<bool> is_large(const HostKernel& kernel, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<size_t> least;
  size_t largest = 0;
  const auto meet = [&](at::ScalarType dtype) {
    const auto found = kernel.min_bytes.find(dtype);
    if (found != kernel.min_bytes.end()) least = found->second;
  };
  meet(at::ScalarType::Undefined);
  for (const auto& argument : arguments) {
    if (argument.isScalar()) meet(argument.toScalar().type());
    if (argument.isTensor() && argument.toTensor().defined()) {
      meet(argument.toTensor().scalar_type());
      largest = std::max(largest, argument.toTensor().nbytes());
    }
  }
  return least ? std::optional(largest >= *least) : std::nullopt;
}

}  // namespace

Tape& tape_of(c10::DeviceIndex device) {
  if (tapes[device] == nullptr) {
    const auto tape = callback("tape")(device);
    tapes[device] = new Tape{tape.attr("ledger").attr("runs_now"),
                             tape.attr("note_read"),
                             tape.attr("collect"),
                             tape.attr("lend"),
                             tape.attr("store").attr("hosts"),
                             tape.attr("pending").attr("entries"),
                             tape.attr("backend").attr("interprets").cast<bool>()};
  }
  return *tapes[device];
}

py::handle hosts_of(c10::DeviceIndex device) { return tape_of(device).hosts; }

void forget_tapes() { tapes = {}; }

bool bring_to_host(const Call& call) {
  const auto on_tape = [](const Operand& operand) { return operand.slot->on_tape; };
  // Another thread may give one back to the tape meanwhile.
  while (std::ranges::any_of(call.operands, on_tape)) {
    py::dict slots;
    for (const auto& operand : call.operands) {
      if (on_tape(operand)) slots[py::int_(operand.slot->id)] = py::capsule(operand.slot);
    }
    const CleanState clean;
    if (!tape_of(call.device.index()).lend(slots).cast<bool>()) return false;
  }
  return true;
}

HostCall::HostCall(const c10::OperatorHandle& op, const HostKernel& kernel, const Call& call,
                   c10::ArrayRef<c10::IValue> arguments)
    : op_(op),
      kernel_(kernel),
      call_(call),
      arguments_(arguments),
      tape_(tape_of(call.device.index())) {
  if (const auto large = kernel.function.is_none() ? std::nullopt : is_large(kernel, arguments)) {
    if (*large && !kernel.plain.contains(call.hash())) function_ = kernel.function;
    undone_ = kernel.undone && !*large;
  }
  stack_.reserve(std::max(arguments.size(), op.schema().returns().size()));
  for (const auto& argument : arguments) stack_.push_back(on_host(argument));
}

c10::IValue HostCall::on_host(const c10::IValue& argument) {
  if (argument.isDevice()) return c10::Device(at::kCPU);
  if (argument.isTensor() && argument.toTensor().is_privateuseone()) {
    // Some kernels ask whether two arguments are the very same tensor.
    const auto before = std::min<size_t>(twins_.size(), 8);
    for (const auto i : c10::irange(before)) {
      if (call_.operands[i].tensor->is_same(argument.toTensor())) {
        return twins_.emplace_back(at::Tensor(twins_[i]));
      }
    }
    return twins_.emplace_back(twin(call_.operands[twins_.size()]));
  }
  if (!argument.isTensorList() && !argument.isOptionalTensorList()) return argument;
  c10::impl::GenericList list(argument.toList().elementType());
  list.reserve(argument.toListRef().size());
  for (const auto& element : argument.toListRef()) list.push_back(on_host(element));
  return list;
}

bool HostCall::run(c10::ArrayRef<std::optional<size_t>> aliases,
                   c10::SmallVectorImpl<c10::IValue>& results) {
  const CleanState clean;
  const KeepingDenormals denormals;
  const auto follow_twins = [&] {
    for (const auto i : c10::irange(twins_.size())) {
      if (call_.operands[i].written) follow(*call_.operands[i].tensor, twins_[i]);
    }
  };
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 1> before;
  for (const auto i : c10::irange(undone_ ? twins_.size() : 0)) {
    if (call_.operands[i].written) before.emplace_back(twins_[i], twins_[i].clone());
  }
  try {
    if (!function_) {
      call_aten();
    } else if (!call_function()) {
      return false;
    }
  } catch (...) {
    for (const auto& [written, old] : before) {
      const bool writable = at::has_internal_overlap(written) != at::MemOverlap::Yes;
      if (writable && written.sizes() == old.sizes()) written.copy_(old);
    }
    follow_twins();
    throw;
  }
  follow_twins();
  for (const auto& operand : call_.operands) {
    if (operand.written) count(*operand.tensor, (!function_ && !undone_) || operand.overwritten);
  }
  for (const auto i : c10::irange(aliases.size())) {
    results.push_back(aliases[i] ? arguments_[*aliases[i]] : on_device(std::move(stack_[i])));
  }
  return true;
}

void HostCall::call_aten() {
  op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
}

bool HostCall::call_function() {
  const py::gil_scoped_acquire gil;
  const auto& generator = call_.generator.value_or(default_generator(call_.device.index()));
  const auto returned = function_(to_python(op_.schema(), stack_), generator);
  if (returned.is_none()) return false;
  if (!returned.is(py::handle(Py_NotImplemented))) {
    stack_ = from_python(op_.schema(), returned);
    return true;
  }
  if (kernel_.plain.size() >= kMaxPlain) kernel_.plain.clear();
  kernel_.plain.insert(call_.hash());
  function_ = {};
  const py::gil_scoped_release others;
  call_aten();
  return true;
}

c10::IValue HostCall::on_device(c10::IValue result) {
  if (result.isTensorList()) {
    auto tensors = std::move(result).toTensorList();
    for (const auto i : c10::irange(tensors.size())) {
      tensors.set(i, on_device(tensors.extract(i)).toTensor());
    }
    return tensors;
  }
  if (!result.isTensor() || !result.toTensor().defined()) return result;
  auto tensor = adopt(std::move(result).toTensor(), call_.device.index());
  count(tensor, true);
  return tensor;
}

// An op that writes at indices has a function, and touches an unknown part of its tensor.
void HostCall::count(const at::Tensor& written, bool whole) {
  tape_.tensors_written.fetch_add(1, std::memory_order_relaxed);
  if (whole) tape_.bytes_written.fetch_add(written.nbytes(), std::memory_order_relaxed);
}

}  // namespace xlite
