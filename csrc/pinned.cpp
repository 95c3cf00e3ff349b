#include "pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "guard.h"

namespace xlite {
namespace {

using c10::CachingAllocator::Stat;

struct PinnedAllocator final : at::HostAllocator {
  static PinnedAllocator& instance() {
    static auto* pinned = new PinnedAllocator;
    return *pinned;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    const std::lock_guard lock(mutex_);
    if (data != nullptr) sizes_.emplace(data, nbytes);
    bytes_.increase(nbytes);
    return {data, data, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
  bool owns(const void* data) {
    const std::lock_guard lock(mutex_);
    return sizes_.contains(data);
  }

  // No copy outlasts its call, and nothing that was freed is kept.
  bool record_event(void* data, void*, c10::Stream) override { return owns(data); }
  void empty_cache() override {}

  at::HostStats get_stats() override {
    const std::lock_guard lock(mutex_);
    at::HostStats stats;
    stats.allocated_bytes = stats.active_bytes = bytes_;
    return stats;
  }
  void reset_accumulated_stats() override { reset(&Stat::reset_accumulated); }
  void reset_peak_stats() override { reset(&Stat::reset_peak); }

 private:
  // One DataLoader forks its workers while the thread of another pins a batch.
  PinnedAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* data) {
    auto& self = instance();
    const std::lock_guard lock(self.mutex_);
    if (const auto entry = self.sizes_.extract(data)) self.bytes_.decrease(entry.mapped());
    c10::free_cpu(data);
  }

  void reset(void (Stat::*how)()) {
    const std::lock_guard lock(mutex_);
    (bytes_.*how)();
  }

  std::mutex mutex_;
  std::unordered_map<const void*, size_t> sizes_;
  Stat bytes_;
};

REGISTER_HOST_ALLOCATOR(kXlite, &PinnedAllocator::instance())

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* data) { return PinnedAllocator::instance().owns(data); }

}  // namespace xlite
