// PyTorch's hooks for an accelerator: generators, pinned memory and storage resizing.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>
#include <unordered_set>

#include "generator.h"
#include "storage.h"

namespace xlite {
namespace {

// Plain host memory that remembers its addresses, so that is_pinned() holds after pin_memory().
struct PinnedAllocator final : c10::Allocator {
  static PinnedAllocator& instance() {
    static auto* pinned = new PinnedAllocator;
    return *pinned;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    const std::lock_guard lock(mutex_);
    if (data != nullptr) live_.insert(data);
    return {data, data, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
  bool owns(const void* data) {
    const std::lock_guard lock(mutex_);
    return live_.count(data) != 0;
  }

 private:
  // One DataLoader forks its workers while the thread of another pins a batch.
  PinnedAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* data) {
    const std::lock_guard lock(instance().mutex_);
    instance().live_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> live_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().owns(data);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

[[maybe_unused]] const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace
}  // namespace xlite
