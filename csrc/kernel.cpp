#include "kernel.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/library.h>

#include "call.h"
#include "clean_state.h"
#include "generator.h"
#include "python.h"
#include "storage.h"

namespace xlite {
namespace {

constexpr size_t kMaxPlans = 1 << 14;

// The fields of graph.call.Planner.
struct Op {
  int64_t id;
  py::object python;
  std::vector<Parameter> parameters;
};

// The fields of graph.call.Plan.
struct Plan {
  py::object function;                         // Takes (signature, slots, words, caller), or the
  py::object signature;                        // arguments if this is None.
  std::vector<c10::IValue> results;            // Meta tensors stand for those to allocate.
  std::vector<std::optional<size_t>> aliases;  // The argument that a result is, if any.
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

// Unlike PyTorch's conversion, this keeps a wrapped number a tensor, as the CPU kernel needs it.
py::object to_python(const c10::IValue& value, const c10::TypePtr& declared) {
  const auto* optional = declared->castRaw<c10::OptionalType>();
  const auto kind = (optional ? optional->getElementType() : declared)->kind();
  if (value.isTensor()) return value.toTensor().defined() ? py::cast(value.toTensor()) : py::none();
  if (value.isInt() && kind == c10::TypeKind::ScalarTypeType) return py::cast(value.toScalarType());
  if (value.isInt() && kind == c10::TypeKind::MemoryFormatType) {
    return py::cast(value.toMemoryFormat());
  }
  if (value.isInt() && kind == c10::TypeKind::LayoutType) {
    auto* layout = reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout()));
    return py::reinterpret_borrow<py::object>(layout);
  }
  return torch::jit::toPyObject(value);
}

py::tuple to_python(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  py::tuple objects(arguments.size());
  for (const auto i : c10::irange(arguments.size())) {
    objects[i] = to_python(arguments[i], schema.arguments()[i].real_type());
  }
  return objects;
}

// Takes one object for each of the schema's returns.
std::vector<c10::IValue> from_python(const c10::FunctionSchema& schema, const py::sequence& all) {
  std::vector<c10::IValue> results;
  for (const auto i : c10::irange(schema.returns().size())) {
    results.push_back(torch::jit::toIValue(all[i], schema.returns()[i].real_type()));
  }
  return results;
}

std::shared_ptr<Op> find_op(const c10::OperatorHandle& handle) {
  if (const auto found = cache.ops.find(handle); found != cache.ops.end()) return found->second;
  const CleanState clean;
  const auto python = callback("describe")(handle.schema().name(), handle.schema().overload_name());
  auto op = std::make_shared<Op>(Op{cache.next_op++, python, {}});
  for (const auto parameter : python.attr("parameters")) {
    op->parameters.push_back({parameter.attr("written").cast<bool>(),
                              parameter.attr("run_time").cast<bool>(),
                              parameter.attr("pinned").cast<std::vector<double>>(),
                              parameter.attr("keyed").cast<bool>()});
  }
  if (python.attr("lasting").cast<bool>()) cache.ops.emplace(handle, op);
  return op;
}

std::shared_ptr<Plan> find_plan(const Op& op, const c10::FunctionSchema& schema, const Call& call,
                                c10::ArrayRef<c10::IValue> arguments) {
  if (const auto found = cache.plans.find(call.key()); found != cache.plans.end()) {
    return found->second;
  }
  const CleanState clean;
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
    plan->aliases = op.python.attr("aliases").cast<decltype(plan->aliases)>();
    plan->draws = python.attr("draws").cast<decltype(plan->draws)>();
  }
  if (python.attr("lasting").cast<bool>()) {
    // Emptying the cache costs no compile: an equal call gets its old signature back.
    if (cache.plans.size() >= kMaxPlans) std::exchange(cache.plans, {});
    cache.plans.emplace(call.key(), plan);
  }
  return plan;
}

c10::IValue instantiate(const c10::IValue& result, Call& call) {
  if (result.isTensorList()) {
    c10::List<at::Tensor> tensors;
    for (const auto& each : result.toListRef())
      tensors.push_back(instantiate(each, call).toTensor());
    return tensors;
  }
  if (!result.isTensor() || !result.toTensor().defined()) return result;
  const auto& like = result.toTensor();
  auto tensor = allocate(like.sizes(), like.strides(), like.scalar_type(), call.device.index());
  call.slots.push_back(slot_of(tensor.storage()));
  return tensor;
}

void record(const Plan& plan, Call& call) {
  if (plan.draws) {
    const auto& generator = call.generator.value_or(default_generator(call.device.index()));
    const auto [seed, offset] = reserve(generator, *plan.draws);
    call.words.append({static_cast<int64_t>(seed), static_cast<int64_t>(offset)});
  }
  py::tuple slots(call.slots.size());
  for (const auto i : c10::irange(call.slots.size())) {
    PyTuple_SET_ITEM(slots.ptr(), i, py::int_(call.slots[i]).release().ptr());
  }
  const py::bytes words(reinterpret_cast<char*>(call.words.data()), call.words.size_in_bytes());
  const py::int_ thread(caller());
  PyObject* arguments[] = {plan.signature.ptr(), slots.ptr(), words.ptr(), thread.ptr()};
  const auto done = py::reinterpret_steal<py::object>(
      PyObject_Vectorcall(plan.function.ptr(), arguments, std::size(arguments), nullptr));
  if (!done) throw py::error_already_set();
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

void kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const auto& schema = handle.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  c10::SmallVector<c10::IValue, 4> results;
  {
    const py::gil_scoped_acquire gil;
    notice_backward();
    const auto op = find_op(handle);
    Call call(op->id, op->parameters, arguments);
    if (call.generator) check_generator(*call.generator, call.device);
    const auto plan = find_plan(*op, schema, call, arguments);
    // PyTorch leaves this to the kernel in ops that return nothing, such as the foreach ones.
    if (schema.returns().empty()) call.bump_versions();
    if (plan->signature.is_none()) {
      const CleanState clean;
      const auto all = from_python(schema, plan->function(to_python(schema, arguments)));
      results.append(all.begin(), all.end());
    } else {
      for (const auto i : c10::irange(plan->results.size())) {
        const auto alias = plan->aliases[i];
        results.push_back(alias ? arguments[*alias] : instantiate(plan->results[i], call));
      }
      record(*plan, call);
    }
  }
  torch::jit::drop(*stack, arguments.size());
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
