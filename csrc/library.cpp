#include "library.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/thread_pool.h>
#include <c10/util/ScopeExit.h>
#include <omp.h>
#include <xla/ffi/api/ffi.h>

#include <future>

namespace xlite {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const int64_t>;

at::ScalarType scalar_type(ffi::DataType type) {
  static const std::unordered_map<ffi::DataType, at::ScalarType> types{
      {ffi::PRED, at::kBool}, {ffi::U8, at::kByte},       {ffi::S8, at::kChar},
      {ffi::S16, at::kShort}, {ffi::S32, at::kInt},       {ffi::S64, at::kLong},
      {ffi::F16, at::kHalf},  {ffi::BF16, at::kBFloat16}, {ffi::F32, at::kFloat},
      {ffi::F64, at::kDouble}};
  return types.at(type);
}

// One call, which may be cut along the first dimension into pieces that run side by side.
struct Call {
  c10::OperatorHandle op;
  std::vector<ffi::AnyBuffer> operands, results;
  // For each of the schema's arguments: -1 for None, 1 or 0 for the next operand, which is cut or
  // is not, and otherwise a count followed by that many integers.
  Ints arguments;
  // For each result, which of the op's returns it takes.
  Ints returns;
  int64_t pieces;
  bool channels_last;

  at::Tensor tensor(const ffi::AnyBuffer& buffer, bool cut, int64_t piece) const {
    auto sizes = buffer.dimensions();
    at::Tensor whole = at::from_blob(buffer.untyped_data(), {sizes.begin(), sizes.size()},
                                     scalar_type(buffer.element_type()));
    if (channels_last && whole.dim() > 2) whole = whole.movedim(-1, 1);
    if (!cut) return whole;
    return whole.slice(0, sizes[0] * piece / pieces, sizes[0] * (piece + 1) / pieces);
  }

  torch::jit::Stack stack(int64_t piece) const {
    torch::jit::Stack stack;
    auto operand = operands.begin();
    const int64_t* word = arguments.begin();
    for (const c10::Argument& argument : op.schema().arguments()) {
      const int64_t head = *word++;
      auto is = [&](const auto& type) { return type->isSubtypeOf(*argument.type()); };
      if (head < 0) {
        stack.emplace_back();
      } else if (is(c10::TensorType::get())) {
        stack.emplace_back(tensor(*operand++, head, piece));
      } else {
        const c10::IntArrayRef values(word, head);
        word += head;
        if (is(c10::BoolType::get())) {
          stack.emplace_back(values[0] != 0);
        } else if (is(c10::ListType::ofBools())) {
          stack.emplace_back(std::vector<bool>(values.begin(), values.end()));
        } else if (is(c10::ListType::ofInts())) {
          stack.emplace_back(values);
        } else {
          stack.emplace_back(values[0]);
        }
      }
    }
    return stack;
  }

  ffi::Error run(int64_t piece) const try {
    // Pieces keep XLA's threads busy already, and OpenMP's would go on spinning afterwards.
    const int threads = at::get_num_threads();
    omp_set_num_threads(pieces > 1 ? 1 : threads);
    auto restore = c10::make_scope_exit([&] { omp_set_num_threads(threads); });
    torch::jit::Stack values = stack(piece);
    op.callBoxed(values);
    for (size_t i = 0; i < results.size(); ++i) {
      tensor(results[i], true, piece).copy_(values.at(returns[i]).toTensor());
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
};

// OpenMP starts a team for each thread that uses it, so all uncut calls go through one thread.
ffi::Error run_uncut(const Call& call) {
  static auto* thread = new c10::ThreadPool(1);
  auto result = std::make_shared<std::promise<ffi::Error>>();
  auto future = result->get_future();
  thread->run([&call, result] { result->set_value(call.run(0)); });
  return future.get();
}

ffi::Future start(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view name, std::string_view overload, Ints arguments, Ints returns,
                  int64_t pieces, bool channels_last) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(std::string(name).c_str(),
                                                           std::string(overload).c_str());
  auto call = std::make_shared<Call>(Call{op, {}, {}, arguments, returns, pieces, channels_last});
  for (size_t i = 0; i < operands.size(); ++i) {
    call->operands.push_back(*operands.get<ffi::AnyBuffer>(i));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call->results.push_back(**results.get<ffi::AnyBuffer>(i));
  }
  ffi::CountDownPromise done(pieces);
  ffi::Future future(done);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    // Never on this thread, which may be the user's, with autocast or a mode in force.
    pool.Schedule(
        [=]() mutable { done.CountDown(pieces > 1 ? call->run(piece) : run_uncut(*call)); });
  }
  return future;
}

XLA_FFI_DEFINE_HANDLER(kHandler, start,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("name")
                           .Attr<std::string_view>("overload")
                           .Attr<Ints>("arguments")
                           .Attr<Ints>("returns")
                           .Attr<int64_t>("pieces")
                           .Attr<bool>("channels_last"));

ffi::Error nothing(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER(kNothing, nothing, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

void* nothing_handler() { return reinterpret_cast<void*>(kNothing); }

void* library_handler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace xlite
