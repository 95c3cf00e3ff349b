// torch_xlite._C. Loading it registers the allocator, guard, hooks and kernels with PyTorch.
#include <ATen/ScalarOps.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

#include <csignal>

#include "allocator.h"
#include "at_once.h"
#include "clean_state.h"
#include "collectives.h"
#include "generator.h"
#include "guard.h"
#include "host.h"
#include "kernel.h"
#include "library.h"
#include "one_thread.h"

PYBIND11_MODULE(_C, m) {
  m.attr("MAX_DEVICES") = xlite::kMaxDevices;
  m.def("call_cleanly", [](const pybind11::function& function) {
    const xlite::CleanState clean;
    const xlite::KeepingDenormals denormals;
    return function();
  });
  m.def("on_one_thread", [](const pybind11::function& function) {
    const xlite::OneThread alone;
    return function();
  });
  m.def("wrap_number", [](pybind11::handle number) {
    const auto value = torch::jit::toIValue(number, c10::NumberType::get());
    return at::native::wrapped_scalar_tensor(value.toScalar());
  });
  m.attr("NOTHING_HANDLER") = pybind11::capsule(xlite::nothing_handler());
  m.attr("LIBRARY_HANDLER") = pybind11::capsule(xlite::library_handler());
  m.attr("UPDATE_HANDLER") = pybind11::capsule(xlite::update_handler());
  m.attr("DENORMALS_HANDLER") = pybind11::capsule(xlite::denormals_handler());
  // Calls `signal.signal`, which would also replace a handler that C code has put before Python's.
  m.def("swap_handler", [](pybind11::handle signal, int number, pybind11::handle handler) {
    struct sigaction kept;
    sigaction(number, nullptr, &kept);
    pybind11::object before = signal(number, handler);
    sigaction(number, &kept, nullptr);
    return before;
  });
  m.def("without_arguments", [](pybind11::function function) {
    return pybind11::cpp_function([function](pybind11::args) { function(); });
  });
  m.def(
      "transfer",
      [](const at::Tensor& target, const at::Tensor& source) {
        std::optional<xlite::OneThread> alone;
        if (source.is_cpu() && target.is_cpu() && target.nbytes() <= xlite::OneThread::kMaxCopy)
          alone.emplace();
        return target.copy_(source);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
  m.def("borrow", xlite::borrow);
  m.def("storage_bytes", xlite::bytes_of);
  m.def("is_shared", [](const at::Tensor& x) { return x.storage().use_count() > 1; });
  m.def("owner_of", xlite::owner_of);
  m.def("receive", [](pybind11::capsule slot, const std::optional<at::Tensor>& memory) {
    return xlite::receive(*slot.get_pointer<xlite::Slot>(), memory);
  });
  m.def("on_tape", [](const std::vector<at::Tensor>& tensors, pybind11::function function) {
    std::vector<xlite::Operand> operands;
    for (const auto& x : tensors)
      operands.push_back({&x, &xlite::slot_of(x.storage()), false, false});
    const xlite::Pinned pinned(operands, xlite::hosts_of);
    return function();
  });
  m.def("drain_work", [](c10::DeviceIndex device) {
    auto& tape = xlite::tape_of(device);
    return std::pair(tape.tensors_written.exchange(0), tape.bytes_written.exchange(0));
  });
  m.def("forget_tapes", xlite::forget_tapes);
  m.def("reserve", xlite::reserve);
  m.def("caller", xlite::caller);
  m.def("claim", xlite::claim);
  m.def("dead_bytes", xlite::dead_bytes);
  m.def("drain_dead_slots", xlite::drain_dead_slots);
  m.def("land_finished_collectives", xlite::land_finished_collectives,
        pybind11::call_guard<pybind11::gil_scoped_release>());
  m.def("default_generator", xlite::default_generator);
  // untyped_storage() would leave a reference behind, and autograd would then stop reusing the
  // tensor.
  m.def("storage_nbytes", [](const at::Tensor& tensor) { return tensor.storage().nbytes(); });
  m.def("slot", [](const at::Tensor& tensor) { return xlite::slot_of(tensor.storage()).id; });
  m.def("is_wrapped_number",
        [](const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); });
}
