// scaled_dot_product_attention asks this stub whether the backend has a fused form.
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/csrc/utils/pybind.h>

#include "python.h"

namespace at::native {
namespace {

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
               const std::optional<Tensor>& mask, double dropout, bool, std::optional<double>,
               bool grouped) {
  const bool fused =
      xlite::call_python<bool>("fuses_attention", query, key, value, mask, dropout, grouped);
  return static_cast<int64_t>(fused ? SDPBackend::overrideable : SDPBackend::math);
}

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose)

}  // namespace at::native
