#include "library.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/thread_pool.h>
#include <omp.h>
#include <xla/ffi/api/ffi.h>

#include <bit>
#include <future>
#include <latch>

#include "one_thread.h"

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

// The rows that are this piece's share.
at::Tensor share(const at::Tensor& whole, int64_t piece, int64_t pieces) {
  return whole.slice(0, whole.size(0) * piece / pieces, whole.size(0) * (piece + 1) / pieces);
}

// One call, which may be cut along the first dimension into pieces that run side by side.
struct Call {
  c10::OperatorHandle op;
  std::vector<ffi::AnyBuffer> operands, results;
  // For each of the schema's arguments: -1 for None, 1 or 0 for the next operand, which is cut or
  // is not, and otherwise a count followed by that many integers or letters, or a float's bits.
  Ints arguments;
  // For each result, which of the op's returns it takes.
  Ints returns;
  int64_t pieces;
  bool channels_last;
  // Empty, or what the results are clamped to as they are copied.
  ffi::Span<const double> limits;

  at::Tensor tensor(const ffi::AnyBuffer& buffer, bool cut, int64_t piece) const {
    if (buffer.element_type() == ffi::U64) {  // The address of a tensor that Python keeps alive.
      auto* impl = *static_cast<c10::TensorImpl**>(buffer.untyped_data());
      return at::Tensor(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(impl));
    }
    auto sizes = buffer.dimensions();
    at::Tensor whole = at::from_blob(buffer.untyped_data(), {sizes.begin(), sizes.size()},
                                     scalar_type(buffer.element_type()));
    if (channels_last && whole.dim() > 2) whole = whole.movedim(-1, 1);
    return cut ? share(whole, piece, pieces) : whole;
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
        } else if (is(c10::FloatType::get()) && !is(c10::IntType::get())) {
          stack.emplace_back(std::bit_cast<double>(values[0]));
        } else if (is(c10::StringType::get())) {
          stack.emplace_back(std::string(values.begin(), values.end()));
        } else if (is(c10::ListType::create(c10::OptionalType::create(c10::NumberType::get())))) {
          stack.emplace_back(c10::List<std::optional<at::Scalar>>());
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

  void run(int64_t piece) const {
    torch::jit::Stack values = stack(piece);
    op.callBoxed(values);
    for (size_t i = 0; i < results.size(); ++i) {
      auto target = tensor(results[i], true, piece);
      const auto& result = values.at(returns[i]).toTensor();
      limits.size() ? at::clamp_out(target, result, limits[0], limits[1]) : target.copy_(result);
    }
  }
};

using Work = std::function<void(int64_t piece)>;

ffi::Error attempt(const Work& work, int64_t piece) try {
  work(piece);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

ffi::Error run_piece(const Work& work, int64_t piece) {
  const OneThread alone;
  return attempt(work, piece);
}

// OpenMP starts a team for each thread that uses it, so all uncut calls go through one thread.
ffi::Error run_uncut(const Work& work, int threads) {
  static auto* thread = new c10::ThreadPool(1);
  auto result = std::make_shared<std::promise<ffi::Error>>();
  auto future = result->get_future();
  thread->run([&work, result, threads] {
    at::internal::lazy_init_num_threads();  // Or ATen would do so later, with another count.
    omp_set_num_threads(threads);
    result->set_value(attempt(work, 0));
  });
  return future.get();
}

// Never on this thread, which may be the user's, with autocast or a mode in force.
ffi::Future schedule(ffi::ThreadPool pool, int64_t pieces, const Work& work) {
  ffi::CountDownPromise done(pieces);
  ffi::Future future(done);
  const auto threads = pool.num_threads();
  for (int64_t piece = 0; piece < pieces; ++piece) {
    pool.Schedule([=]() mutable {
      done.CountDown(pieces > 1 ? run_piece(work, piece) : run_uncut(work, threads));
    });
  }
  return future;
}

ffi::Future start(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view name, std::string_view overload, Ints arguments, Ints returns,
                  int64_t pieces, bool channels_last, ffi::Span<const double> limits) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(std::string(name).c_str(),
                                                           std::string(overload).c_str());
  auto call =
      std::make_shared<Call>(Call{op, {}, {}, arguments, returns, pieces, channels_last, limits});
  for (size_t i = 0; i < operands.size(); ++i) {
    call->operands.push_back(*operands.get<ffi::AnyBuffer>(i));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call->results.push_back(**results.get<ffi::AnyBuffer>(i));
  }
  return schedule(pool, pieces, [call](int64_t piece) { call->run(piece); });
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
                           .Attr<bool>("channels_last")
                           .Attr<ffi::Span<const double>>("limits"));

// With one more dimension, for the bytes of each element.
at::Tensor bytes_of(const ffi::AnyBuffer& buffer) {
  std::vector<int64_t> sizes(buffer.dimensions().begin(), buffer.dimensions().end());
  sizes.push_back(ffi::ByteWidth(buffer.element_type()));
  return at::from_blob(buffer.untyped_data(), sizes, at::kByte);
}

// The result is the first operand's buffer.
ffi::Future update(ffi::ThreadPool pool, ffi::AnyBuffer, ffi::AnyBuffer part,
                   ffi::BufferR1<ffi::S64> corner, ffi::Result<ffi::AnyBuffer> result,
                   int64_t pieces) {
  return schedule(pool, pieces, [=, whole = *result](int64_t piece) {
    at::Tensor box = bytes_of(whole);
    for (const auto dim : c10::irange(corner.element_count())) {
      box = box.narrow(dim, corner.typed_data()[dim], part.dimensions()[dim]);
    }
    share(box, piece, pieces).copy_(share(bytes_of(part), piece, pieces));
  });
}

XLA_FFI_DEFINE_HANDLER(kUpdate, update,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::BufferR1<ffi::S64>>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<int64_t>("pieces"));

ffi::Error nothing(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER(kNothing, nothing, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

// XLA has each of its threads flush denormal numbers to zero, and the caller's during a program.
// With `everywhere`, every task waits for the others, so that each thread of the pool takes one.
ffi::Error keep_denormals(ffi::ThreadPool pool, ffi::RemainingRets, bool everywhere) {
  at::globalContext().setFlushDenormal(false);
  if (!everywhere) return ffi::Error::Success();
  const auto all = std::make_shared<std::latch>(pool.num_threads() + 1);
  for (int64_t thread = 0; thread < pool.num_threads(); ++thread) {
    pool.Schedule([all] {
      at::globalContext().setFlushDenormal(false);
      all->arrive_and_wait();
    });
  }
  all->arrive_and_wait();
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(
    kKeepDenormals, keep_denormals,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingRets().Attr<bool>("everywhere"));

}  // namespace

void* denormals_handler() { return reinterpret_cast<void*>(kKeepDenormals); }

void* nothing_handler() { return reinterpret_cast<void*>(kNothing); }

void* update_handler() { return reinterpret_cast<void*>(kUpdate); }

void* library_handler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace xlite
