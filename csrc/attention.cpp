// scaled_dot_product_attention chooses its kernel as on the CPU. The fused one is then the CPU's
// op, which transforms and tracers know, and which lowering/rules/attention.py computes.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <torch/library.h>

namespace at::native {

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &cpu::_fused_sdp_choice)

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_fused_sdp_choice", TORCH_FN(cpu::_fused_sdp_choice));
}

}  // namespace at::native
