#include "host.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/alignment.h>
#include <pybind11/numpy.h>
#include <torch/csrc/utils/pybind.h>

#include "guard.h"
#include "storage.h"

namespace xlite {
namespace {

c10::Storage storage_of(c10::DataPtr data, size_t nbytes) {
  return {c10::Storage::use_byte_size_t(), nbytes, std::move(data), c10::GetCPUAllocator(),
          /*resizable=*/true};
}

// Large zeros from calloc take no memory until they are written.
c10::DataPtr zeros(size_t nbytes) {
  size_t room = nbytes + c10::gAlignment;
  void *block = std::calloc(room, 1), *start = block;
  TORCH_CHECK_WITH(OutOfMemoryError, block, "xlite out of memory. Tried to allocate ", nbytes);
  return {std::align(c10::gAlignment, nbytes, start, room), block, std::free, at::kCPU};
}

at::Tensor tensor_of(c10::Storage storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

bool stands_for(const at::Tensor& made, const at::Tensor& tensor, const Slot& slot) {
  return made.defined() && made.storage().is_alias_of(slot.host) &&
         made.dtype() == tensor.dtype() && made.sizes() == tensor.sizes() &&
         made.strides() == tensor.strides() && made.storage_offset() == tensor.storage_offset() &&
         made.is_conj() == tensor.is_conj() && made.is_neg() == tensor.is_neg();
}

void drop_owner(void* owner) {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  Py_DECREF(static_cast<PyObject*>(owner));
}

}  // namespace

at::Tensor twin(const Operand& operand) {
  const auto& tensor = *operand.tensor;
  auto& slot = *operand.slot;
  if (!operand.written && stands_for(slot.made, tensor, slot)) return slot.made;
  if (!slot.host) {
    const bool unread = operand.overwritten && covers_storage(tensor);
    auto data = unread ? c10::GetCPUAllocator()->allocate(slot.nbytes) : zeros(slot.nbytes);
    slot.host = storage_of(std::move(data), slot.nbytes);
  }
  auto made = tensor_of(slot.host, tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  if (tensor.is_conj()) made._set_conj(true);
  if (tensor.is_neg()) made._set_neg(true);
  if (!operand.written) slot.made = made;
  return made;
}

at::Tensor adopt(at::Tensor result, c10::DeviceIndex device) {
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided, "xlite has no sparse tensors");
  const bool shared =
      result.storage().use_count() > 1 || (result.dim() == 0 && result.use_count() > 1);
  const bool marked = result.is_conj() || result.is_neg();
  const bool foreign = !result.storage().resizable();
  if (shared || marked || foreign || !covers_storage(result)) result = result.clone();
  auto tensor = allocate(result.sizes(), result.strides(), result.scalar_type(), device);
  auto& slot = slot_of(tensor.storage());
  slot.host = result.storage();
  slot.made = std::move(result);
  return tensor;
}

void follow(const at::Tensor& tensor, const at::Tensor& twin) {
  const auto& storage = tensor.storage();
  const auto nbytes = twin.storage().nbytes();
  if (nbytes != storage.nbytes()) {
    const c10::DeviceGuard guard(storage.device());
    storage.set_data_ptr_noswap(allocator()->allocate(nbytes));
    storage.set_nbytes(nbytes);
  }
  auto& slot = slot_of(storage);
  const bool moved = slot.host.unsafeGetStorageImpl() != twin.storage().unsafeGetStorageImpl();
  if (moved && !slot.on_tape) slot.host = twin.storage();
  slot.made.reset();
  if (tensor.is_conj() != twin.is_conj()) tensor._set_conj(twin.is_conj());
  if (tensor.sizes() != twin.sizes() || tensor.strides() != twin.strides()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(),
                                                        twin.storage_offset());
  }
}

Pinned::Pinned(c10::ArrayRef<Operand> operands, py::handle (*hosts)(c10::DeviceIndex))
    : operands_(operands) {
  for (const auto& operand : operands) {
    auto& slot = *operand.slot;
    if (slot.host) {
      slot.made.reset();
      hosts(slot.device)[py::int_(slot.id)] = twin(operand);
      slot.made.reset();
      slot.host = {};
    }
    slot.on_tape = true;
    ++slot.pins;
  }
}

Pinned::~Pinned() {
  for (const auto& operand : operands_) --operand.slot->pins;
}

bool receive(Slot& slot, const std::optional<at::Tensor>& memory) {
  if (slot.pins > 0) return false;
  if (memory) {
    TORCH_INTERNAL_ASSERT(memory->storage().nbytes() >= slot.nbytes);
    slot.host = memory->storage();
    slot.host.set_nbytes(slot.nbytes);  // An array may be padded.
  }
  slot.on_tape = false;
  return true;
}

at::Tensor borrow(uintptr_t address, int64_t nbytes, py::object owner) {
  c10::DataPtr data(reinterpret_cast<void*>(address), owner.release().ptr(), drop_owner, at::kCPU);
  auto bytes = tensor_of(storage_of(std::move(data), nbytes), caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({nbytes});
  return bytes;
}

py::object bytes_of(const at::Tensor& tensor) {
  const auto& storage = tensor.storage();
  const py::capsule holder(new c10::Storage(storage),
                           [](void* held) { delete static_cast<c10::Storage*>(held); });
  return py::array_t<uint8_t>(static_cast<py::ssize_t>(storage.nbytes()),
                              static_cast<const uint8_t*>(storage.data()), holder);
}

py::object owner_of(const at::Tensor& tensor) {
  auto* owner = tensor.storage().data_ptr().cast_context<PyObject>(drop_owner);
  return owner ? py::reinterpret_borrow<py::object>(owner) : py::none();
}

}  // namespace xlite
