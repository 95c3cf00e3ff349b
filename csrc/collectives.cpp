#include "collectives.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace xlite {
namespace {

// `get_future()`, `result()` and `is_completed()` come with the GIL. What they wait for may need
// it: Gloo's threads take it to free tensors.
class WithoutGil {
  std::optional<pybind11::gil_scoped_release> released_;

 public:
  WithoutGil() {
    if (PyGILState_Check()) released_.emplace();
  }
};

struct Staged {
  at::Tensor device, host;
};

// What a collective has still to copy back. It outlives the handle, as the transfer does.
class Delivery {
 public:
  Delivery(c10::intrusive_ptr<c10d::Work> work, std::vector<Staged> outputs)
      : work(std::move(work)), outputs(std::move(outputs)) {}

  void land() {
    const WithoutGil others;
    std::call_once(landed_, [this] {
      const at::AutoDispatchBelowADInplaceOrView untracked;
      for (const auto& [device, host] : outputs) device.copy_(host);
    });
  }

  const c10::intrusive_ptr<c10d::Work> work;
  const std::vector<Staged> outputs;
  std::atomic<bool> abandoned{false};  // Whether its handle is gone.

 private:
  std::once_flag landed_;
};

// The deliveries that have not landed, oldest first.
class Pending {
 public:
  void add(std::shared_ptr<Delivery> delivery) {
    const std::lock_guard lock(mutex_);
    deliveries_.push_back(std::move(delivery));
  }
  void remove(const std::shared_ptr<Delivery>& delivery) {
    const std::lock_guard lock(mutex_);
    std::erase(deliveries_, delivery);
  }
  std::vector<std::shared_ptr<Delivery>> all() {
    const std::lock_guard lock(mutex_);
    return deliveries_;
  }
  void land_finished(bool only_abandoned = false) {
    for (const auto& delivery : all()) {
      if ((only_abandoned && !delivery->abandoned) || !delivery->work->isCompleted()) continue;
      if (delivery->work->isSuccess()) delivery->land();
      remove(delivery);
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Delivery>> deliveries_;
};

// Leaked, because tensors cannot be freed after Python has ended.
Pending& pending = *new Pending;

// Results are copied back by the thread that waits. Were the transport's thread to do it, they
// would land at a different place on the tape in every step, and each place is a new program.
class StagedWork final : public c10d::Work {
 public:
  StagedWork(c10::intrusive_ptr<Work> host, std::vector<Staged> outputs, bool is_barrier = false)
      : Work(-1, host->retrieveOpType()),
        host_(host),
        delivery_(std::make_shared<Delivery>(std::move(host), std::move(outputs))),
        is_barrier_(is_barrier) {
    if (!delivery_->outputs.empty() && !is_receive()) pending.add(delivery_);
  }
  ~StagedWork() override {
    delivery_->abandoned = true;
    if (is_receive() && !awaited_) {
      TORCH_WARN("Nothing waited for an asynchronous receive, so its xlite tensor lacks the data");
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const WithoutGil others;
    awaited_ = true;
    if (!host_->wait(timeout)) return false;
    synchronize();
    return true;
  }
  bool isCompleted() override {
    if (!host_->isCompleted()) return false;
    awaited_ = true;
    if (host_->isSuccess()) synchronize();
    return true;
  }
  void synchronize() override {
    if (is_barrier_) pending.land_finished();
    if (awaited_ || host_->isCompleted()) {
      delivery_->land();
      pending.remove(delivery_);
    }
    Work::synchronize();
  }
  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    std::vector<at::Tensor> tensors;
    for (const auto& output : delivery_->outputs) tensors.push_back(output.device);
    return tensors;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result());
    return future;
  }

  bool isSuccess() const override { return host_->isSuccess(); }
  std::exception_ptr exception() const override { return host_->exception(); }
  int sourceRank() const override { return host_->sourceRank(); }
  void abort() override { host_->abort(); }

 private:
  // Gloo never reports one finished until it is waited for.
  bool is_receive() const { return c10d::isP2POp(opType_) && !delivery_->outputs.empty(); }

  const c10::intrusive_ptr<Work> host_;
  const std::shared_ptr<Delivery> delivery_;
  const bool is_barrier_;
  std::atomic<bool> awaited_{false};
};

// A tensor, or nested lists of them, on the host. Adds each to `staged`.
c10::IValue to_host(const c10::IValue& value, bool with_values, std::vector<Staged>& staged) {
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const auto& each : value.toListRef()) list.push_back(to_host(each, with_values, staged));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().is_privateuseone()) return value;
  const auto& tensor = value.toTensor();
  const auto host = at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
  staged.push_back({tensor, with_values ? host.copy_(tensor) : host});
  return host;
}

// The schemas do not say what a collective does with its first argument. It only reads the others.
template <bool kReadsFirst, bool kWritesFirst>
void through_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  pending.land_finished(/*only_abandoned=*/true);
  const auto count = op.schema().arguments().size(), base = stack->size() - count;
  const c10::IValue first = (*stack)[base];
  std::vector<Staged> outputs, inputs;
  {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    (*stack)[base] = to_host(first, kReadsFirst, kWritesFirst ? outputs : inputs);
    for (auto i = base + 1; i < base + count; ++i) (*stack)[i] = to_host((*stack)[i], true, inputs);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  if (op.schema().returns().size() > 1) (*stack)[base] = first;
  if (auto host = stack->back().toCustomClass<c10d::Work>()) {
    stack->back() = c10::intrusive_ptr<c10d::Work>(
        c10::make_intrusive<StagedWork>(std::move(host), std::move(outputs)));
  }
}

// A group that takes CPU tensors runs its barriers on one, so these are met ahead of any backend.
void barrier(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kBackends(c10::DispatchKeySet::FULL_AFTER,
                                          c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBackends, stack);
  if (pending.all().empty()) return;
  if (op.schema().returns().empty()) return pending.land_finished();
  if (auto host = stack->back().toCustomClass<c10d::Work>()) {
    stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<StagedWork>(
        std::move(host), std::vector<Staged>(), /*is_barrier=*/true));
  }
}

struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <bool kReadsFirst, bool kWritesFirst>
void serve(torch::Library& library, std::initializer_list<const char*> ops) {
  // PyTorch warns when its own kernels, which only forward to a backend, are replaced.
  Quiet quiet;
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  for (const auto* op : ops) {
    library.impl(
        op, torch::CppFunction::makeFromBoxedFunction<&through_host<kReadsFirst, kWritesFirst>>());
  }
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, m) {
  serve<true, true>(m, {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_"});
  serve<true, false>(m, {"barrier", "send"});
  serve<false, true>(
      m, {"_allgather_base_", "_reduce_scatter_base_", "allgather_", "allgather_coalesced_",
          "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_", "gather_", "recv_",
          "recv_any_source_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_", "scatter_"});
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (const auto* op : {"barrier", "monitored_barrier_"}) {
    m.impl(op, torch::CppFunction::makeFromBoxedFunction<&barrier>());
  }
}

}  // namespace

void land_finished_collectives() { pending.land_finished(); }

}  // namespace xlite
