// scaled_dot_product_attention chooses its kernel as on the CPU. The fused one is then the CPU's
// op, which transforms and tracers know, and which lowering/rules/attention.py computes.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/library.h>

namespace at::native {
namespace {

// The CPU stores all scores of a call with dropout. From this many on, xlite does not.
constexpr int64_t kManyScores = 1 << 25;

bool is_plain(const Tensor& x) {
  const auto wrappers = c10::python_ks | c10::functorch_transforms_ks |
                        DispatchKeySet({DispatchKey::Functionalize, DispatchKey::NestedTensor});
  return !x.key_set().has_any(wrappers) && !x._fw_grad(0).defined();
}

// Whether to take the op of lowering/composites/attention.py, which no transform or tracer knows.
bool drops_in_blocks(const Tensor& query, const Tensor& key, const Tensor& value,
                     const std::optional<Tensor>& mask, double dropout) {
  if (dropout <= 0 || dropout >= 1 || torch::jit::tracer::isTracing()) return false;
  if (!std::ranges::all_of(std::array{query, key, value, mask.value_or(query)}, is_plain)) {
    return false;
  }
  return globalContext().userEnabledFlashSDP() && query.dim() == 4 && key.dim() == 4 &&
         query.size(0) * query.size(1) * query.size(2) * key.size(2) >= kManyScores;
}

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
               const std::optional<Tensor>& mask, double dropout, bool causal,
               std::optional<double> scale, bool grouped) {
  const bool in_blocks = drops_in_blocks(query, key, value, mask, dropout);
  const auto choice = cpu::_fused_sdp_choice(query, key, value, mask, in_blocks ? 0 : dropout,
                                             causal, scale, grouped);
  const bool fused = choice == static_cast<int64_t>(SDPBackend::flash_attention);
  return in_blocks && fused ? static_cast<int64_t>(SDPBackend::overrideable) : choice;
}

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose)

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_fused_sdp_choice", TORCH_FN(choose)); }

}  // namespace at::native
