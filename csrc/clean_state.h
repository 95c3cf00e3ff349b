#pragma once

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "storage.h"

namespace xlite {

// Besides ops, torch.jit.trace records each size that Python asks for, with no dispatch key.
class Untraced {
  std::shared_ptr<torch::jit::tracer::TracingState> trace_ = torch::jit::tracer::getTracingState();

 public:
  Untraced() {
    if (trace_) torch::jit::tracer::setTracingState(nullptr);
  }
  ~Untraced() {
    if (trace_) torch::jit::tracer::setTracingState(trace_);
  }
};

// torch.set_flush_denormal(True) is for the CPU, and reaches no tier.
class KeepingDenormals {
  static inline volatile double smallest_ = std::numeric_limits<double>::min();
  const bool flushing_ = smallest_ / 2 == 0;

 public:
  KeepingDenormals() {
    if (flushing_) at::globalContext().setFlushDenormal(false);
  }
  ~KeepingDenormals() {
    if (flushing_) at::globalContext().setFlushDenormal(true);
  }
};

// Hides the caller's autograd, autocast, modes, transforms and tracer, which must not shape a plan
// that every caller shares.
class CleanState {
  static constexpr auto kExcluded = c10::default_excluded_set |
                                    c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                    c10::python_ks;
  using Functions = at::impl::PythonTorchFunctionTLS;

  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, kExcluded};
  Untraced untraced_;  // After the keys, since it asserts that the tracer's is not excluded.
  Unfilled unfilled_;
  c10::AutoGradMode grad_{false};
  at::impl::TorchFunctionDisabledState functions_ = Functions::get_disabled_state();

 public:
  CleanState() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
  ~CleanState() { Functions::set_disabled_state(functions_); }
};

}  // namespace xlite
