#include "allocator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include <atomic>
#include <mutex>

#include "guard.h"
#include "python.h"

namespace xlite {
namespace {

using c10::CachingAllocator::Stat;

// Libraries compare data_ptr() to find sharing, so slots get disjoint address ranges. No process
// can map these, so a stray access faults at once.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 60;
constexpr uintptr_t kLastAddress = uintptr_t{7} << 60;
constexpr uintptr_t kAlignment = 512;

struct DeviceState {
  std::atomic<size_t> capacity{0};  // Zero until Python has started the device.
  std::vector<SlotId> dead;
  std::atomic<size_t> dead_bytes{0};
  Stat bytes, count;
};

struct State {
  std::mutex mutex;
  SlotId next_id = 0;
  uintptr_t next_address = kFirstAddress;
  std::array<DeviceState, kMaxDevices> devices;
};

// Leaked, because tensors can outlive static destructors.
State& state = *new State;

// Runs on any thread, with or without the GIL.
void release(void* context) {
  const std::unique_ptr<Slot> slot(static_cast<Slot*>(context));
  const std::lock_guard lock(state.mutex);
  auto& device = state.devices[slot->device];
  if (slot->on_tape) {
    device.dead.push_back(slot->id);
    device.dead_bytes += slot->nbytes;
  }
  device.bytes.decrease(slot->nbytes);
  device.count.decrease(1);
}

size_t capacity_of(c10::DeviceIndex index) {
  auto& capacity = state.devices[index].capacity;
  if (capacity == 0) {
    capacity = call_python<size_t>("start_device", index);
    // Torch 2.11 never notes this itself, and torch.accelerator.synchronize() then does nothing.
    torch::utils::set_requires_device_init(kXlite, false);
  }
  return capacity;
}

struct SlotAllocator final : c10::DeviceAllocator {
  SlotAllocator() {
    // A child must ask Python again, which refuses if JAX was running at the fork.
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                   [] {
                     state.mutex.unlock();
                     for (auto& device : state.devices) device.capacity = 0;
                   });
  }

  c10::DataPtr allocate(size_t nbytes) override {
    const auto index = current_device();
    const auto capacity = capacity_of(index);
    TORCH_CHECK_WITH(OutOfMemoryError, nbytes <= capacity,
                     "xlite out of memory. Tried to allocate ",
                     c10::CachingAllocator::format_size(nbytes), ", but xlite:", +index, " has ",
                     c10::CachingAllocator::format_size(capacity), " in all.");
    const std::lock_guard lock(state.mutex);
    if (state.next_address > kLastAddress) state.next_address = kFirstAddress;
    void* address = nbytes == 0 ? nullptr : reinterpret_cast<void*>(state.next_address);
    state.next_address += (nbytes / kAlignment + 1) * kAlignment;
    state.devices[index].bytes.increase(nbytes);
    state.devices[index].count.increase(1);
    return {address, new Slot{state.next_id++, nbytes, index}, release, {kXlite, index}};
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "xlite storages cannot be copied by address");
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { call_python("empty_cache"); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const auto& device = state.devices[resolve(index)];
    const std::lock_guard lock(state.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocation[all] = stats.active[all] = stats.segment[all] = device.count;
    stats.allocated_bytes[all] = stats.active_bytes[all] = device.bytes;
    stats.reserved_bytes[all] = stats.requested_bytes[all] = device.bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    reset(index, &Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex index) override { reset(index, &Stat::reset_peak); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    index = resolve(index);
    const auto capacity = capacity_of(index);
    const std::lock_guard lock(state.mutex);
    const auto used = static_cast<size_t>(state.devices[index].bytes.current);
    return {capacity - std::min(used, capacity), capacity};
  }

 private:
  static void reset(c10::DeviceIndex index, void (Stat::*how)()) {
    auto& device = state.devices[resolve(index)];
    const std::lock_guard lock(state.mutex);
    (device.bytes.*how)();
    (device.count.*how)();
  }
};

REGISTER_ALLOCATOR(kXlite, allocator())

}  // namespace

c10::Allocator* allocator() {
  static auto* instance = new SlotAllocator;
  return instance;
}

Slot& slot_of(const c10::Storage& storage) {
  auto* slot = storage.data_ptr().cast_context<Slot>(release);
  TORCH_CHECK(slot != nullptr, "xlite cannot use a storage that was made from a raw address");
  return *slot;
}

std::optional<Slice> slice_of(const c10::Storage& storage) {
  // PyTorch gives a slice its parent's allocator, and makes that parent its context.
  const auto& data = storage.data_ptr();
  if (storage.allocator() != allocator() || storage.resizable() || data.get_deleter() == release ||
      data.get_context() == nullptr) {
    return std::nullopt;
  }
  c10::Storage parent(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(
      static_cast<c10::StorageImpl*>(data.get_context())));
  const auto start =
      reinterpret_cast<uintptr_t>(data.get()) - reinterpret_cast<uintptr_t>(parent.data());
  TORCH_CHECK(start <= parent.nbytes() && storage.nbytes() <= parent.nbytes() - start,
              "xlite cannot use a slice of a storage that has been resized since");
  const auto outer = slice_of(parent);
  return outer ? Slice{outer->whole, outer->start + start} : Slice{parent, start};
}

std::vector<SlotId> drain_dead_slots(c10::DeviceIndex device) {
  const std::lock_guard lock(state.mutex);
  state.devices.at(device).dead_bytes = 0;
  return std::exchange(state.devices[device].dead, {});
}

size_t dead_bytes(c10::DeviceIndex device) { return state.devices[device].dead_bytes; }

}  // namespace xlite
