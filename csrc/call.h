// Splits the arguments of a call into a key, slots and run-time words.
//
// The key holds everything that a check or an output can depend on, so that calls with equal keys
// can share a plan. What it leaves out is tested here on every call.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <string_view>

#include "allocator.h"

namespace xlite {

// What Python says of one argument of an op.
struct Parameter {
  bool written = false;
  bool run_time = false;       // Whether numbers here reach the program as inputs,
  std::vector<double> pinned;  // apart from these values.
  bool keyed = false;          // Whether each new value needs a new plan all the same.
  bool overwritten = false;    // Whether the op writes all of the tensor, and reads none.
};

// Where a run-time value went: the storage offset of a tensor, or a number.
struct Position {
  size_t argument;
  size_t element;  // Within a list; otherwise 0.
  size_t word;
  bool wraps;  // The tensor's rows straddle those that its strides divide the storage into.
};

struct Operand {
  const at::Tensor* tensor;
  Slot* slot;
  bool written;
  bool overwritten;
};

class Call {
 public:
  Call(int64_t op, c10::ArrayRef<Parameter> parameters, c10::ArrayRef<c10::IValue> arguments);

  std::string_view key() const {
    return {reinterpret_cast<const char*>(key_.data()), key_.size_in_bytes()};
  }

  size_t hash() const { return std::hash<std::string_view>()(key()); }

  // Tells autograd that the written tensors have changed.
  void bump_versions() const;

  // That of the first xlite tensor, else the device argument, else the CPU.
  c10::Device device = c10::kCPU;
  std::optional<at::Generator> generator;
  c10::SmallVector<Operand, 8> operands;
  // Whether any tensor but a number is on another device.
  bool mixed = false;
  c10::SmallVector<int64_t, 8> words;
  c10::SmallVector<Position, 8> positions;

 private:
  void add(const c10::IValue& value, const Parameter& parameter);
  void add_tensor(const at::Tensor& tensor, const Parameter& parameter);
  void add_operand(const at::Tensor& tensor, const Parameter& parameter);
  void add_number(const c10::Scalar& number, bool run_time, bool keyed);
  void add_overlaps();

  c10::SmallVector<int64_t, 96> key_;
  size_t argument_ = 0;
  size_t element_ = 0;
};

}  // namespace xlite
