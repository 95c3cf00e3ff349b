#include "generator.h"

#include <ATen/EmptyTensor.h>

#include "guard.h"

namespace xlite {
namespace {

constexpr uint64_t kBlock = 4;  // Words that Philox gives for each counter.
constexpr int64_t kStateBytes = 16;

struct PhiloxGenerator final : c10::GeneratorImpl {
  explicit PhiloxGenerator(c10::DeviceIndex index)
      : GeneratorImpl({kXlite, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  uint64_t current_seed() const override { return seed_; }
  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return seed_;
  }

  uint64_t get_offset() const override { return offset_; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kBlock == 0, "offset must be a multiple of 4");
    offset_ = offset;
  }

  // Users store this format: the seed, then the offset, as little-endian 64-bit integers.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({kStateBytes}, at::kByte);
    const uint64_t words[] = {seed_, offset_};
    std::memcpy(state.mutable_data_ptr(), words, kStateBytes);
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == kStateBytes, "RNG state is wrong size: an xlite generator has ",
                kStateBytes, " bytes of state, but got ", state.numel());
    uint64_t words[2];
    std::memcpy(words, state.data(), kStateBytes);
    set_offset(words[1]);
    seed_ = words[0];
  }

 private:
  PhiloxGenerator* clone_impl() const override {
    auto* copy = new PhiloxGenerator(device().index());
    copy->seed_ = seed_;
    copy->offset_ = offset_;
    return copy;
  }

  uint64_t seed_ = c10::default_rng_seed_val;
  uint64_t offset_ = 0;
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  // One for every index that could exist, so that seeding them all needs no device count.
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < kMaxDevices; ++i) {
      all->push_back(at::make_generator<PhiloxGenerator>(i));
      all->back().seed();
    }
    return all;
  }();
  return generators.at(index < 0 ? current_device() : index);
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<PhiloxGenerator>(resolve(index));
}

void check_generator(const at::Generator& generator, c10::Device device) {
  TORCH_CHECK(device.type() == kXlite || generator.device().type() == device.type(), "Expected a '",
              device.type(), "' device type for generator but found '", generator.device().type(),
              "'");
  TORCH_CHECK(generator.device() == device, "Expected a '", device,
              "' generator device but found '", generator.device(), "'");
}

std::pair<uint64_t, uint64_t> reserve(const at::Generator& generator, uint64_t count) {
  auto* state = generator.unsafeGetGeneratorImpl();
  const std::lock_guard lock(state->mutex_);
  const auto offset = state->get_offset();
  state->set_offset(offset + (count + kBlock - 1) / kBlock * kBlock);
  return {state->current_seed(), offset};
}

}  // namespace xlite
