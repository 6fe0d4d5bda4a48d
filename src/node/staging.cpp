#include "node/staging.h"

#include <future>

#include "base/backoff.h"
#include "base/safeguard.h"
#include "base/sentry.h"
#include "memory/checksum.h"
#include "memory/copy.h"

namespace towline {
namespace {

struct Room {
  /// Zero if no bytes were needed.
  protocol::OpId id = 0;
  std::vector<Tensor> tensors;
  Layout layout{};
};

Room make_room(Runtime& runtime, const Manifest& manifest, protocol::Use use, const Staging& how) {
  const std::uint64_t bytes = manifest.placed_bytes();
  if (bytes == 0) {
    runtime.check_open();
    return {0, manifest.place(nowhere(), runtime.pool_device(), nullptr)};
  }
  const auto reservation =
      runtime.reserve({use, bytes, Clock::now() + how.timeout, how.tag, how.verb == "put"}, how.verb);
  const Tensor slot = await(reservation.op, how.interrupt).tensors.front();
  const PoolRoom& room = PoolRoom::of(slot.owner);
  return {reservation.id, manifest.place(room.address(), runtime.pool_device(), slot.owner),
          room.pool->layout(room.slot, manifest)};
}

// Polls a caller's interrupt no more often than it expects.
class Interruption {
 public:
  explicit Interruption(const Interrupt& interrupt) : interrupt_(interrupt) {}

  bool has_come() {
    if (!interrupt_ || Clock::now() - polled_ < kInterruptPeriod) return false;
    polled_ = Clock::now();
    return interrupt_();
  }

 private:
  const Interrupt& interrupt_;
  Time polled_ = Clock::now();
};

Error interrupted() { return {Code::kCancelled, "the copy was interrupted"}; }

void await_streams(cuda::StreamDependency& dependency, const Staging& how) {
  dependency.limit(how.timeout);
  Interruption interruption(how.interrupt);
  const Outcome problem = attempt([&] {
    for (Backoff backoff; !dependency.has_finished(); backoff.pause()) {
      if (interruption.has_come()) throw interrupted();
    }
  });
  if (problem) fail(problem->code(), how.verb, ' ', quote(how.tag.key), ": ", problem->what());
}

// The caller does none of a GPU's copying, so that it can give up on a GPU that hangs.
void await_copiers(Transfer& transfer, const std::future<Outcome>& outcome, const Staging& how) {
  const Time deadline = std::max(cuda::deadline_after(how.timeout), Clock::now() + protocol::kFenceTimeout);
  const auto has_ended = [&](Duration patience) {
    return outcome.wait_for(patience) == std::future_status::ready;
  };
  for (Interruption interruption(how.interrupt); !has_ended(kInterruptPeriod);) {
    const bool is_late = Clock::now() >= deadline;
    if (!is_late && !interruption.has_come()) continue;
    transfer.end(is_late ? Error(Code::kTimeout, "timed out: the copy into the pool did not finish")
                         : interrupted());
    if (!has_ended(protocol::kFenceTimeout)) {
      fail(Code::kUnfenced, "the GPU is stuck copying into the pool; the source stays referenced");
    }
  }
}

// Copies tensors into `room`, once the work in `dependency` has ended, and adds them to `sum` if there is
// one.
void fill(Copiers& copiers, const std::vector<Tensor>& tensors, const Layout& source,
          const Layout& destination, const Room& room, cuda::StreamDependency dependency, const Staging& how,
          const std::shared_ptr<Checksum>& sum = nullptr) {
  if (source.size() == 0) return;
  if (!dependency.empty()) await_streams(dependency, how);
  const auto ended = std::make_shared<std::promise<Outcome>>();
  auto outcome = ended->get_future();
  const auto job = std::make_shared<CopyJob>(
      CopyJob{std::make_shared<Transfer>(destination, [ended](const Outcome& end) { ended->set_value(end); }),
              [source, sum](const Layout& to, Range chunk) {
                copy(source, to, chunk);
                if (sum) sum->add(source, chunk);
              },
              {},
              source.device()});
  if (const Outcome problem = attempt([&] { copiers.submit(job, job->suits_a_caller()); }))
    job->transfer->end(problem);
  for (Interruption interruption(how.interrupt); job->suits_a_caller() && job->step();) {
    if (interruption.has_come()) job->transfer->end(interrupted());
  }
  if (const Outcome stuck = job->suits_a_caller() ? std::nullopt : attempt([&] {
        await_copiers(*job->transfer, outcome, how);
      })) {
    sentry::watch([held = std::pair(tensors, room.tensors), later = outcome.share()] {
      return later.wait_for(Duration::zero()) == std::future_status::ready;
    });
    throw Error(*stuck);
  }
  if (const Outcome problem = outcome.get()) throw Error(*problem);
}

}  // namespace

Item await(const Op& op, const Interrupt& interrupt) {
  try {
    if (!Operation::of(op).wait(kNever, interrupt)) op.cancel();
  } catch (...) {
    if (!TOWLINE_WITHOUT(cancel_on_throwing_interrupt))
      op.cancel();  // The interrupt has thrown, and the caller will have no handle.
    Operation::of(op).give_back();
    throw;
  }
  return op.result();
}

Tensor allocate(Runtime& runtime, const Shape& shape, DType dtype, Duration timeout,
                const Interrupt& interrupt) {
  const Manifest manifest = Manifest::of({{.dtype = dtype, .shape = shape}}, {});
  return make_room(runtime, manifest, protocol::Use::kTensor, {"empty", {}, false, timeout, interrupt})
      .tensors.front();
}

Item duplicate(Runtime& runtime, Item item, const Staging& how) {
  const Manifest manifest = Manifest::of(item.tensors, item.metadata);
  const Layout original = Layout::of(item.tensors);
  cuda::StreamDependency dependency = runtime.dependency_of(item.tensors);
  Room room = make_room(runtime, manifest, protocol::Use::kTensor, how);
  fill(runtime.copiers(), item.tensors, original, room.layout, room, std::move(dependency), how);
  return {std::move(room.tensors), std::move(item.metadata)};
}

Op stage(Runtime& runtime, Item item, const Staging& how, const std::function<Op(Runtime::Staged)>& offer) {
  const auto manifest = std::make_shared<Manifest>(Manifest::of(item.tensors, std::move(item.metadata)));
  const auto original = std::make_shared<Layout>(Layout::of(item.tensors));
  cuda::StreamDependency dependency = runtime.dependency_of(item.tensors);
  if (!how.copy) return offer({std::move(item.tensors), {manifest, original}, 0, std::move(dependency)});

  // First, as a put may end the offer that it replaces in order to get room.
  if (!dependency.empty()) await_streams(dependency, how);
  Room room = make_room(runtime, *manifest, protocol::Use::kOffer, how);
  try {
    const auto copied = std::make_shared<Layout>(room.layout);
    const auto sum = runtime.options().checksum ? std::make_shared<Checksum>() : nullptr;
    fill(runtime.copiers(), item.tensors, *original, *copied, room, std::move(dependency), how, sum);
    return offer({std::move(room.tensors), {manifest, copied, sum ? sum->value() : 0}, room.id});
  } catch (...) {
    runtime.cancel(room.id);
    throw;
  }
}

}  // namespace towline
