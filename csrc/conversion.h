// An op's arguments as Python objects, and its results back.
#pragma once

#include <ATen/core/function_schema.h>

#include "python.h"

namespace xlite {

py::tuple to_python(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

// Takes one object for each of the schema's returns.
std::vector<c10::IValue> from_python(const c10::FunctionSchema& schema, const py::sequence& all);

}  // namespace xlite
