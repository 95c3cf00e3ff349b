#include "storage.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/resize_cpu_dispatch.h>
#include <ATen/ops/set_cpu_dispatch.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "allocator.h"
#include "guard.h"

namespace xlite {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

c10::Device checked_device(std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(c10::Device(kXlite));
}

bool fills_new_memory() {
  const auto& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory() &&
         !Unfilled::is_active();
}

at::Tensor filled_if_asked(at::Tensor tensor) {
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(checked_device(device, pin_memory));
  return filled_if_asked(
      at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  return filled_if_asked(allocate(sizes, strides, c10::dtype_or_default(dtype),
                                  checked_device(device, pin_memory).index()));
}

// An upload goes straight into a slot only if no pending op touches that.
at::Tensor to_copy(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                   std::optional<at::Layout> layout, std::optional<at::Device> device,
                   std::optional<bool> pin_memory, bool non_blocking,
                   std::optional<at::MemoryFormat> format) {
  const Unfilled unfilled;
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

// Forward-mode differentiation makes these. A slot that was never written holds zeros.
at::Tensor zero_tensor(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout>, std::optional<at::Device> device,
                       std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(checked_device(device, pin_memory));
  return at::detail::empty_generic(sizes, allocator(), kKeys.add(c10::DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

at::Tensor bytes_of(const c10::Storage& storage, size_t count) {
  auto bytes = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), kKeys,
                                                        caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(count)});
  return bytes;
}

// A new storage of this size, with a recorded copy of the bytes that both hold.
c10::Storage copy_of(const c10::Storage& storage, size_t nbytes) {
  const c10::DeviceGuard guard(storage.device());
  c10::Storage fresh(c10::Storage::use_byte_size_t(), nbytes, allocator(), /*resizable=*/true);
  if (const auto kept = std::min(nbytes, storage.nbytes()); kept > 0) {
    bytes_of(fresh, kept).copy_(bytes_of(storage, kept));
  }
  return fresh;
}

// A recorded copy is lazy already. PyTorch's own would watch for a write through the address.
at::Tensor lazy_clone(const at::Tensor& self) {
  auto clone = at::detail::make_tensor<c10::TensorImpl>(
      copy_of(self.storage(), self.storage().nbytes()), self.key_set(), self.dtype());
  clone.unsafeGetTensorImpl()->set_sizes_and_strides(self.sizes(), self.strides(),
                                                     self.storage_offset());
  return clone;
}

// ATen's own resize_ and set_ only change metadata once the storage is large enough.
void grow(const c10::Storage& storage, size_t itemsize, int64_t offset, at::IntArrayRef sizes,
          at::IntArrayRef strides = {}) {
  // ATen refuses these itself, in its own words.
  const bool refused = offset < 0 || storage.device_type() != kXlite ||
                       (!strides.empty() && strides.size() != sizes.size());
  if (refused || std::any_of(sizes.begin(), sizes.end(), [](auto size) { return size <= 0; })) {
    return;
  }
  const auto needed = strides.empty()
                          ? at::detail::computeStorageNbytesContiguous(sizes, itemsize, offset)
                          : at::detail::computeStorageNbytes(sizes, strides, itemsize, offset);
  if (needed > storage.nbytes()) resize_storage(storage, needed);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  const auto old_nbytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != sizes || format.has_value()) {
    grow(self.storage(), self.itemsize(), self.storage_offset(), sizes);
  } else {
    grow(self.storage(), self.itemsize(), self.storage_offset(), sizes, self.strides());
  }
  at::cpu::resize_(self, sizes, format);
  return fills_new_memory() ? at::native::fill_resize_deterministic_(self, old_nbytes) : self;
}

at::Tensor& set_layout(at::Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef sizes,
                       at::IntArrayRef strides) {
  grow(storage, self.itemsize(), offset, sizes, strides);
  // A slice of a storage has no slot, so the tensor views those bytes of the whole.
  if (auto slice = slice_of(storage); slice && offset >= 0) {
    TORCH_CHECK(slice->start % self.itemsize() == 0, "xlite cannot view ", self.dtype(),
                " in a slice that starts at byte ", slice->start, " of its storage");
    offset += static_cast<int64_t>(slice->start / self.itemsize());
    storage = std::move(slice->whole);
  }
  return at::cpu::set_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage) {
  return at::cpu::set_(self, std::move(storage));
}

at::Tensor& set_tensor(at::Tensor& self, const at::Tensor& source) {
  return at::cpu::set_(self, source);
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_tensor(self, allocate({0}, {1}, self.scalar_type(), self.device().index()));
}

// PyTorch's own list of dense backends lacks PrivateUse1. Without this, Module.to() would replace
// parameters, and so untie shared weights.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto plain = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
           (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return (plain(self) && plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

void record_stream(at::Tensor&, at::Stream) {}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  m.impl("_to_copy", TORCH_FN(to_copy));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("resize_", TORCH_FN(resize));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage", TORCH_FN(set_storage));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_layout));
  m.impl("set_.source_Tensor", TORCH_FN(set_tensor));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  m.impl("record_stream", TORCH_FN(record_stream));
}

}  // namespace

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                    c10::DeviceIndex device) {
  c10::OptionalDeviceGuard guard;
  if (device != current_device()) guard.reset_device({kXlite, device});
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys, dtype);
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  if (nbytes == storage.nbytes()) return;
  storage.set_data_ptr_noswap(std::move(copy_of(storage, nbytes).mutable_data_ptr()));
  storage.set_nbytes(nbytes);
}

}  // namespace xlite
