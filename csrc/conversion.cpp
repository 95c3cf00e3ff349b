#include "conversion.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/jit/python/pybind_utils.h>

namespace xlite {
namespace {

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

}  // namespace

py::tuple to_python(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  py::tuple objects(arguments.size());
  for (const auto i : c10::irange(arguments.size())) {
    objects[i] = to_python(arguments[i], schema.arguments()[i].real_type());
  }
  return objects;
}

std::vector<c10::IValue> from_python(const c10::FunctionSchema& schema, const py::sequence& all) {
  std::vector<c10::IValue> results;
  for (const auto i : c10::irange(schema.returns().size())) {
    results.push_back(torch::jit::toIValue(all[i], schema.returns()[i].real_type()));
  }
  return results;
}

}  // namespace xlite
