// PyTorch's device guard: devices, streams and events.
// A device runs its work in the order of the calls, so a stream is only a label.
#include "guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "python.h"

namespace xlite {
namespace {

using Clock = std::chrono::steady_clock;

thread_local c10::DeviceIndex current = 0;
thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};

struct Event {
  c10::DeviceIndex device = 0;
  Clock::time_point time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kXlite; }

  c10::Device getDevice() const override { return {kXlite, current}; }
  void setDevice(c10::Device device) const override { current = resolve(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kXlite, std::exchange(current, resolve(device.index()))};
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    try {
      return call_python<c10::DeviceIndex>("device_count");
    } catch (const std::exception&) {
      return 0;  // The first allocation reports why JAX cannot start.
    }
  }

  c10::DeviceCapability getDeviceCapability(c10::Device) const override {
    c10::DeviceCapability capability;
    auto& types = capability.capability_data.supported_scalar_types;
    types.has_QInt8 = types.has_QUInt8 = types.has_QInt32 = 0;
    types.has_QUInt4x2 = types.has_QUInt2x4 = 0;
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[resolve(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last{0};
    return stream(device, ++last);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    auto& id = current_streams[resolve(next.device_index())];
    return stream(next.device(), std::exchange(id, next.id()));
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    call_python("synchronize", resolve(index));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  // Pending work starts only when it is asked for, so a poll that did not run it would never end.
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    const bool timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    if (timed) synchronizeStream(stream);
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {stream.device_index(), Clock::now()};
  }
  void block(void*, const c10::Stream&) const override {}
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronizeDevice(static_cast<Event*>(event)->device);
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

 private:
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kXlite, resolve(device.index())}, id);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::DeviceIndex current_device() { return current; }

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index < 0) return current;
  // Python is asked only about an index that has not been seen to exist.
  static std::atomic<c10::DeviceIndex> known{1};
  if (index >= known) {
    known = std::min(call_python<c10::DeviceIndex>("device_count"), kMaxDevices);
    TORCH_CHECK(index < known, "xlite: invalid device ordinal ", +index, "; there are ",
                +known.load(), " xlite devices");
  }
  return index;
}

}  // namespace xlite
