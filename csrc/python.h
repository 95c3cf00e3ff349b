// The way back into Python. Every decision is made there, by torch_xlite/graph/callbacks.py.
#pragma once

#include <pybind11/pybind11.h>

namespace xlite {

namespace py = pybind11;

// The function of that name in the callbacks module. The caller holds the GIL.
inline py::object callback(const char* name) {
  return py::module_::import("torch_xlite.graph.callbacks").attr(name);
}

// Calls a callback from a thread that may not hold the GIL.
template <typename Result = void, typename... Args>
Result call_python(const char* name, Args&&... args) {
  py::gil_scoped_acquire gil;
  return callback(name)(std::forward<Args>(args)...).template cast<Result>();
}

}  // namespace xlite
