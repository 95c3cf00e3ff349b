// torch.distributed on xlite tensors: each collective runs on host copies, through the group's CPU
// backend. This is C++ because PyTorch keeps a Work after its Python half would have been freed.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace xlite {
namespace {

struct Staged {
  at::Tensor device, host;
};

// Results are copied back by the thread that waits. Were the transport's thread to do it, they
// would land at a different place on the tape in every step, and each place is a new program.
class StagedWork final : public c10d::Work {
 public:
  StagedWork(c10::intrusive_ptr<Work> host, std::vector<Staged> outputs)
      : Work(-1, host->retrieveOpType()), host_(std::move(host)), outputs_(std::move(outputs)) {}
  ~StagedWork() override {
    if (!awaited_ && !outputs_.empty()) {
      TORCH_WARN(
          "Nothing waited for an asynchronous collective, so its xlite tensors lack its result");
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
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
    std::call_once(delivered_, [this] {
      const at::AutoDispatchBelowADInplaceOrView untracked;
      for (const auto& [device, host] : outputs_) device.copy_(host);
    });
    Work::synchronize();
  }
  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    std::vector<at::Tensor> tensors;
    for (const auto& output : outputs_) tensors.push_back(output.device);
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
  const c10::intrusive_ptr<Work> host_;
  const std::vector<Staged> outputs_;
  std::atomic<bool> awaited_{false};
  std::once_flag delivered_;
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

}  // namespace
}  // namespace xlite
