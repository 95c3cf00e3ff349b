#include "call.h"

#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/bit_cast.h>

#include "guard.h"

namespace xlite {
namespace {

enum Tag : int64_t { kNone, kOperand, kHost, kForeign, kStatic, kRunTime, kList, kText, kOther };

// Every value at which PyTorch's checks on a number change their verdict: the limits of the dtypes,
// and those of a probability. Numbers on the same side of each pass or fail alike.
constexpr double kLimits[] = {-INFINITY,
                              -0x1.fffffep127,
                              -0x1.fep127,
                              -0x1p63,
                              -0x1p32 + 1,
                              -0x1p31,
                              -65535,
                              -65504,
                              -32768,
                              -255,
                              -128,
                              -1,
                              0,
                              1,
                              127,
                              255,
                              32767,
                              65504,
                              65535,
                              0x1p31 - 1,
                              0x1p32 - 1,
                              0x1p63,
                              0x1p64,
                              0x1.fep127,
                              0x1.fffffep127,
                              INFINITY};

int64_t range_of(double value) {
  if (std::isnan(value)) return -1;
  const auto* limit = std::lower_bound(std::begin(kLimits), std::end(kLimits), value);
  return 2 * (limit - kLimits) + (*limit == value);
}

c10::Scalar number_in(const at::Tensor& tensor) {
  // Python numbers arrive in these two types, and item() would cost a dispatch.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
  }
  return tensor.item();
}

// A dynamic slice clamps silently, so ir/layout.py takes one only on this proof: at each of
// its strides, the tensor stays within one row of the storage.
bool wraps(const at::Tensor& tensor) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (const auto dim : c10::irange(tensor.dim())) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
      dims.emplace_back(tensor.stride(dim), tensor.size(dim));
    }
  }
  std::sort(dims.begin(), dims.end());
  int64_t span = 0, run = 0;
  for (const auto& [stride, size] : dims) {
    // A dimension that continues the one inside it starts no new rows.
    if (stride != run && tensor.storage_offset() % stride + span >= stride) return true;
    span += (size - 1) * stride;
    run = size * stride;
  }
  return false;
}

}  // namespace

Call::Call(int64_t op, c10::ArrayRef<Parameter> parameters, c10::ArrayRef<c10::IValue> arguments) {
  key_ = {op, static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
          at::globalContext().deterministicAlgorithms()};
  for (; argument_ < arguments.size(); ++argument_) {
    element_ = 0;
    add(arguments[argument_], parameters[argument_]);
  }
  if (!operands.empty()) device = operands.front().tensor->device();
  for (const auto& operand : operands) mixed |= operand.slot->device != device.index();
  key_.push_back(device.index());
  add_overlaps();
}

void Call::add(const c10::IValue& value, const Parameter& parameter) {
  if (value.isTensor()) {
    add_tensor(value.toTensor(), parameter);
  } else if (value.isNone()) {
    key_.push_back(kNone);
  } else if (value.isScalar()) {
    const auto number = value.toScalar();
    const auto pinned = [&](double candidate) { return number.toComplexDouble() == candidate; };
    const bool run_time = parameter.run_time && std::ranges::none_of(parameter.pinned, pinned);
    add_number(number, run_time, parameter.keyed);
  } else if (value.isList()) {
    const auto elements = value.toListRef();
    key_.append({kList, static_cast<int64_t>(elements.size())});
    for (; element_ < elements.size(); ++element_) add(elements[element_], parameter);
  } else if (value.isString()) {
    const auto text = value.toStringView();
    key_.append({kText, static_cast<int64_t>(text.size())});
    key_.append(text.begin(), text.end());
  } else if (value.isGenerator()) {
    if (value.toGenerator().defined()) generator = value.toGenerator();
    key_.push_back(kNone);
  } else if (value.isDevice()) {
    device = value.toDevice();
    if (device.type() == kXlite) device.set_index(resolve(device.index()));
    key_.append({kOther, static_cast<int64_t>(device.type()), device.index()});
  } else {
    key_.push_back(kOther);
  }
}

void Call::add_tensor(const at::Tensor& tensor, const Parameter& parameter) {
  if (!tensor.defined()) return key_.push_back(kNone);
  if (tensor.is_privateuseone()) return add_operand(tensor, parameter);
  const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  const bool number = tensor.is_cpu() && tensor.dim() == 0 && !parameter.written;
  if (number && (wrapped || parameter.run_time)) {
    key_.append({kHost, static_cast<int64_t>(tensor.scalar_type()), wrapped});
    add_number(number_in(tensor), parameter.run_time, parameter.keyed);
  } else {
    // Python handles such a call itself each time, so it needs no more than this.
    mixed = true;
    key_.append({kForeign, static_cast<int64_t>(tensor.device().type()), tensor.dim(),
                 static_cast<int64_t>(tensor.scalar_type())});
  }
}

void Call::add_operand(const at::Tensor& tensor, const Parameter& parameter) {
  const auto& storage = tensor.storage();
  const auto nbytes = static_cast<int64_t>(storage.nbytes());
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  operands.push_back({&tensor, &slot_of(storage), parameter.written, parameter.overwritten});
  key_.append({kOperand, static_cast<int64_t>(tensor.scalar_type()), nbytes,
               tensor.dim() << 16 | tensor.device().index() << 2 | tensor.is_conj() << 1 |
                   tensor.is_neg()});
  key_.append(sizes.begin(), sizes.end());
  key_.append(strides.begin(), strides.end());
  if (tensor.numel() == 0) return;

  int64_t extent = 1;
  for (const auto dim : c10::irange(sizes.size())) extent += (sizes[dim] - 1) * strides[dim];
  const auto capacity = nbytes / tensor.element_size();
  TORCH_CHECK(tensor.storage_offset() + extent <= capacity, "A tensor with sizes ", sizes,
              ", strides ", strides, " and storage offset ", tensor.storage_offset(),
              " is out of bounds for its storage of ", nbytes, " bytes");
  if (extent < capacity) {  // Only then can the offset differ between calls.
    positions.push_back({argument_, element_, words.size(), wraps(tensor)});
    words.push_back(tensor.storage_offset());
    key_.push_back(positions.back().wraps);
  }
}

void Call::add_number(const c10::Scalar& number, bool run_time, bool keyed) {
  key_.append({run_time ? kRunTime : kStatic, static_cast<int64_t>(number.type())});
  if (run_time) positions.push_back({argument_, element_, words.size(), false});
  const auto add_part = [&](auto part) {
    const auto bits = c10::bit_cast<int64_t>(part);
    if (run_time) words.push_back(bits);
    key_.push_back(run_time && !keyed ? range_of(static_cast<double>(part)) : bits);
  };
  if (number.isComplex()) {
    add_part(number.toComplexDouble().real());
    add_part(number.toComplexDouble().imag());
  } else if (number.isFloatingPoint()) {
    add_part(number.toDouble());
  } else if (number.type() == at::kUInt64) {
    add_part(number.toUInt64());
  } else {
    add_part(number.toLong());
  }
}

void Call::bump_versions() const {
  for (const auto& operand : operands) {
    if (operand.written) operand.tensor->unsafeGetTensorImpl()->bump_version();
  }
}

void Call::add_overlaps() {
  if (std::ranges::none_of(operands, &Operand::written)) return;
  // A foreach op has thousands of operands, which are too many to compare in pairs.
  c10::SmallVector<std::pair<SlotId, size_t>, 8> sorted;
  for (const auto i : c10::irange(operands.size())) sorted.emplace_back(operands[i].slot->id, i);
  std::sort(sorted.begin(), sorted.end());
  for (const auto i : c10::irange(operands.size())) {
    if (!operands[i].written) continue;
    const auto slot_in = &std::pair<SlotId, size_t>::first;
    for (const auto& [slot, j] :
         std::ranges::equal_range(sorted, operands[i].slot->id, {}, slot_in)) {
      if (i == j) continue;
      const auto status = at::get_overlap_status(*operands[i].tensor, *operands[j].tensor);
      key_.append({static_cast<int64_t>(i), static_cast<int64_t>(j), static_cast<int64_t>(status)});
    }
  }
}

}  // namespace xlite
