#include "kernel.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include "at_once.h"
#include "call.h"
#include "clean_state.h"
#include "conversion.h"
#include "generator.h"
#include "guard.h"
#include "host.h"
#include "one_thread.h"
#include "python.h"
#include "storage.h"

namespace xlite {
namespace {

constexpr size_t kMaxPlans = 1 << 14;
// A flush frees the tape's deleted tensors, but none may come while ops run at once.
constexpr size_t kMaxDeadBytes = 1 << 24;
// An op on so few elements takes less time than letting go of the GIL.
constexpr int64_t kMaxTiny = 1 << 10;

// The fields of graph.call.Planner.
struct Op {
  int64_t id;
  py::object python;
  std::vector<Parameter> parameters;
  std::vector<std::optional<size_t>> aliases;  // The argument that a result is, if any.
  bool transfers, multiplies;
  std::optional<HostKernel> host;
};

// The fields of graph.call.Plan.
struct Plan {
  py::object function;               // Takes an entry of the tape, or the arguments
  py::object signature;              // if this is None.
  std::vector<c10::IValue> results;  // Meta tensors stand for those to allocate.
  std::optional<uint64_t> draws;
};

struct KeyHash : std::hash<std::string_view> {
  using is_transparent = void;
};

// Guarded by the GIL, and leaked, because Python objects cannot be freed after Python has ended.
struct Cache {
  int64_t next_op = 0;
  std::unordered_map<c10::OperatorHandle, std::shared_ptr<Op>> ops;
  std::unordered_map<std::string, std::shared_ptr<Plan>, KeyHash, std::equal_to<>> plans;
}& cache = *new Cache;

std::shared_ptr<Op> find_op(const c10::OperatorHandle& handle) {
  if (const auto found = cache.ops.find(handle); found != cache.ops.end()) return found->second;
  const CleanState clean;
  const auto python = callback("describe")(handle.schema().name(), handle.schema().overload_name());
  auto op = std::make_shared<Op>(Op{cache.next_op++, python, {}, {}, false, false, {}});
  for (const auto parameter : python.attr("parameters")) {
    op->parameters.push_back(
        {parameter.attr("written").cast<bool>(), parameter.attr("run_time").cast<bool>(),
         parameter.attr("pinned").cast<std::vector<double>>(), parameter.attr("keyed").cast<bool>(),
         parameter.attr("overwritten").cast<bool>()});
  }
  op->aliases = python.attr("aliases").cast<decltype(op->aliases)>();
  op->transfers = python.attr("transfers").cast<bool>();
  op->multiplies = python.attr("multiplies").cast<bool>();
  if (const py::object host = python.attr("host"); !host.is_none()) {
    op->host = {host.attr("function"),
                {},
                {},
                host.attr("undone").cast<bool>(),
                host.attr("reads").cast<bool>()};
    for (const auto [dtype, nbytes] : py::dict(host.attr("min_bytes"))) {
      const auto key = dtype.is_none() ? at::ScalarType::Undefined : dtype.cast<at::ScalarType>();
      op->host->min_bytes[key] = nbytes.cast<size_t>();
    }
  }
  if (python.attr("lasting").cast<bool>()) cache.ops.emplace(handle, op);
  return op;
}

// What stands for the op in a key.
int64_t identity(const Op& op) {
  if (!op.multiplies) return op.id;
  const auto allows = [](at::Float32Backend backend, at::Float32Op kind, at::Float32Precision low) {
    return int64_t{at::globalContext().float32Precision(backend, kind) == low};
  };
  using enum at::Float32Backend;
  using enum at::Float32Op;
  using enum at::Float32Precision;
  return op.id | allows(CUDA, MATMUL, TF32) << 62 | allows(CUDA, CONV, TF32) << 61 |
         allows(MKLDNN, MATMUL, BF16) << 60;
}

std::shared_ptr<Plan> cached_plan(const Call& call) {
  const auto found = cache.plans.find(call.key());
  return found == cache.plans.end() ? nullptr : found->second;
}

// The ops that a planner calls are captured, and must not run.
thread_local int planning = 0;

std::shared_ptr<Plan> make_plan(const Op& op, const c10::FunctionSchema& schema, const Call& call,
                                c10::ArrayRef<c10::IValue> arguments) {
  const CleanState clean;
  ++planning;
  const auto done = c10::make_scope_exit([] { --planning; });
  py::dict positions;
  for (const auto& at : call.positions) {
    positions[py::make_tuple(at.argument, at.element)] = py::make_tuple(at.word, at.wraps);
  }
  const auto python = op.python.attr("plan")(to_python(schema, arguments), call.device, positions);
  auto plan = std::make_shared<Plan>();
  plan->function = python.attr("function");
  plan->signature = python.attr("signature");
  if (!plan->signature.is_none()) {
    plan->results = from_python(schema, python.attr("results"));
    plan->draws = python.attr("draws").cast<decltype(plan->draws)>();
  }
  if (python.attr("lasting").cast<bool>()) {
    // Emptying the cache costs no compile: an equal call gets its old signature back.
    if (cache.plans.size() >= kMaxPlans) std::exchange(cache.plans, {});
    cache.plans.emplace(call.key(), plan);
  }
  return plan;
}

using Slots = c10::SmallVector<SlotId, 8>;
using Results = c10::SmallVector<c10::IValue, 4>;

c10::IValue instantiate(const c10::IValue& result, c10::DeviceIndex device, Slots& slots) {
  if (result.isTensorList()) {
    c10::List<at::Tensor> tensors;
    for (const auto& each : result.toListRef())
      tensors.push_back(instantiate(each, device, slots).toTensor());
    return tensors;
  }
  if (!result.isTensor() || !result.toTensor().defined()) return result;
  const auto& like = result.toTensor();
  auto tensor = allocate(like.sizes(), like.strides(), like.scalar_type(), device);
  auto& slot = slot_of(tensor.storage());
  slot.on_tape = true;
  slots.push_back(slot.id);
  return tensor;
}

// pybind11's own call builds a tuple.
py::object call_with(py::handle function, py::handle argument) {
  auto* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void record(const Op& op, const Plan& plan, Call& call, c10::ArrayRef<c10::IValue> arguments,
            Results& results) {
  const Pinned pinned(call.operands, hosts_of);
  Slots ids;
  for (const auto& operand : call.operands) ids.push_back(operand.slot->id);
  for (const auto i : c10::irange(plan.results.size())) {
    const auto alias = op.aliases[i];
    results.push_back(alias ? arguments[*alias]
                            : instantiate(plan.results[i], call.device.index(), ids));
  }
  if (plan.draws) {
    const auto& generator = call.generator.value_or(default_generator(call.device.index()));
    const auto [seed, offset] = reserve(generator, *plan.draws);
    call.words.append({static_cast<int64_t>(seed), static_cast<int64_t>(offset)});
  }
  py::tuple slots(ids.size());
  for (const auto i : c10::irange(ids.size())) {
    PyTuple_SET_ITEM(slots.ptr(), i, py::int_(ids[i]).release().ptr());
  }
  const py::bytes words(reinterpret_cast<char*>(call.words.data()), call.words.size_in_bytes());
  const auto entry = py::make_tuple(plan.signature, slots, words, caller());
  // Neither can be in a cycle, and a long tape would bring on full collections.
  PyObject_GC_UnTrack(slots.ptr());
  PyObject_GC_UnTrack(entry.ptr());
  call_with(plan.function, entry);
}

// A backward pass, and a recomputation within one, are places to cut the tape.
void notice_backward() {
  thread_local std::pair<int, bool> last{-1, false};
  const std::pair now{torch::autograd::get_current_graph_task_id(), c10::GradMode::is_enabled()};
  const auto before = std::exchange(last, now);
  if (now.first < 0 || now == before) return;
  if (now.first != before.first) {
    callback("backward_started")();
  } else if (now.second) {
    callback("recomputation_started")();
  }
}

// Whether a call of `item()`, or a copy between devices, involves nothing but host memory.
bool transfers_on_host(const Call& call, c10::ArrayRef<c10::IValue> arguments) {
  const auto elsewhere = [](const c10::IValue& value) {
    return value.isTensor() && !value.toTensor().is_cpu() && !value.toTensor().is_privateuseone();
  };
  return call.operands.size() == 1 && !call.operands[0].slot->on_tape &&
         std::ranges::none_of(arguments, elsewhere);
}

bool is_transfer(const Op& op, const Call& call) {
  return op.transfers && (call.mixed || call.operands.size() == 1);
}

void free_dead_slots(const Call& call) {
  if (dead_bytes(call.device.index()) > kMaxDeadBytes) tape_of(call.device.index()).collect();
}

// Asks the tape. It is not asked while it has ops pending and this one has a plan.
bool runs_at_once(const Op& op, const Call& call, bool planned,
                  c10::ArrayRef<c10::IValue> arguments) {
  if (!op.host || planning > 0 || call.device.type() != kXlite) return false;
  const auto& tape = tape_of(call.device.index());
  if (!tape.interprets) return false;
  if (is_transfer(op, call)) {
    if (!transfers_on_host(call, arguments)) return false;
    // The tape counts the uploads that its pending ops keep alive.
    if (call.operands[0].written && !tape.entries.empty()) return false;
    if (call.operands[0].written) {
      free_dead_slots(call);
    } else {
      tape.note_read();
    }
    return !call.operands[0].slot->on_tape;
  }
  if (call.mixed || (planned && !op.host->reads && !tape.entries.empty())) return false;
  const auto key = op.host->reads ? py::object(py::none()) : py::int_(call.hash());
  if (!call_with(tape.runs_now, key).is(py::handle(Py_True))) return false;
  free_dead_slots(call);
  return bring_to_host(call);
}

// Gives false if the op needs a plan after all.
bool run_at_once(const Op& op, const c10::OperatorHandle& handle, const Call& call,
                 c10::ArrayRef<c10::IValue> arguments, Results& results) try {
  HostCall on_host(handle, *op.host, call, arguments);
  std::optional<OneThread> alone;
  if (is_transfer(op, call) && call.operands[0].tensor->nbytes() <= OneThread::kMaxCopy)
    alone.emplace();
  const auto tiny = [](const Operand& operand) { return operand.tensor->numel() <= kMaxTiny; };
  std::optional<py::gil_scoped_release> others;
  if (call.operands.empty() || !std::ranges::all_of(call.operands, tiny)) others.emplace();
  return on_host.run(op.aliases, results);
} catch (const std::exception& error) {
  const bool lacks_memory = std::strstr(error.what(), "DefaultCPUAllocator") != nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, !lacks_memory, "xlite out of memory in ",
                   handle.schema().name());
  const CleanState clean;
  if (op.python.attr("has_substitute")(to_python(handle.schema(), arguments)).cast<bool>()) {
    return false;
  }
  throw;
}

Results serve(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  const auto& schema = handle.schema();
  const py::gil_scoped_acquire gil;
  // A backward pass then runs on this thread, as the CPU's does. PyTorch's thread for the device
  // would take longer to wake than a small pass takes, and its OpenMP team would fight this one's.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  notice_backward();
  const auto op = find_op(handle);
  Call call(identity(*op), op->parameters, arguments);
  if (call.generator) check_generator(*call.generator, call.device);
  auto plan = cached_plan(call);

  Results results;
  if (runs_at_once(*op, call, plan != nullptr, arguments)) {
    if (run_at_once(*op, handle, call, arguments, results)) {
      if (schema.returns().empty()) call.bump_versions();
      return results;
    }
    // The attempt may have resized a tensor.
    call = Call(identity(*op), op->parameters, arguments);
    plan = cached_plan(call);
  }
  if (!plan) plan = make_plan(*op, schema, call, arguments);
  // PyTorch leaves this to the kernel in ops that return nothing, such as the foreach ones.
  if (schema.returns().empty()) call.bump_versions();
  if (plan->signature.is_none()) {
    const CleanState clean;
    const Pinned pinned(is_transfer(*op, call) ? call.operands : c10::ArrayRef<Operand>(),
                        hosts_of);
    const auto all = from_python(schema, plan->function(to_python(schema, arguments)));
    results.append(all.begin(), all.end());
  } else {
    record(*op, *plan, call, arguments, results);
  }
  return results;
}

void kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const auto count = handle.schema().arguments().size();
  auto results = serve(handle, torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  for (auto& result : results) stack->push_back(std::move(result));
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&kernel>());
}

}  // namespace

uint64_t caller() {
  // A backward pass runs on a thread of PyTorch's. Its first node was made by the user's.
  thread_local std::pair<int, uint64_t> pass{-1, 0};
  const int task = torch::autograd::get_current_graph_task_id();
  if (task >= 0 && task != pass.first) {
    if (const auto node = torch::autograd::get_current_node()) pass = {task, node->thread_id()};
  }
  return task >= 0 && task == pass.first ? pass.second : at::RecordFunction::currentThreadId();
}

void claim(const std::vector<std::string>& ops) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten",
                                             c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const auto& op : ops) {
    library.impl(op.c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
  }
}

}  // namespace xlite
