#include "node/staging.h"

#include <future>

#include "memory/copy.h"

namespace towline {
namespace {

struct Room {
  /// Zero if no bytes were needed.
  protocol::OpId id = 0;
  std::vector<Tensor> tensors;
};

Room make_room(Runtime& runtime, const Manifest& manifest, protocol::Use use, const Staging& how) {
  const std::uint64_t bytes = manifest.placed_bytes();
  if (bytes == 0) {
    runtime.check_open();
    return {0, manifest.place(nowhere(), nullptr)};
  }
  const auto reservation =
      runtime.reserve({use, bytes, Clock::now() + how.timeout, how.tag, how.verb == "put"}, how.verb);
  const Tensor slot = await(reservation.op, how.interrupt).tensors.front();
  return {reservation.id, manifest.place(static_cast<char*>(slot.data), slot.owner)};
}

void copy_together(Copiers& copiers, const Layout& source, const Layout& destination,
                   const Interrupt& interrupt) {
  if (source.size() == 0) return;
  const auto ended = std::make_shared<std::promise<Outcome>>();
  auto outcome = ended->get_future();
  const auto job = std::make_shared<CopyJob>(
      CopyJob{std::make_shared<Transfer>(destination, [ended](const Outcome& how) { ended->set_value(how); }),
              [&source](const Layout& to, Range chunk) { copy(source, to, chunk); }});
  if (const Outcome problem = attempt([&] { copiers.submit(job, true); })) job->transfer->end(problem);
  for (Time polled = Clock::now(); job->step();) {
    if (!interrupt || Clock::now() - polled < kInterruptPeriod) continue;
    if (interrupt()) job->transfer->end(Error(Code::kCancelled, "the copy was interrupted"));
    polled = Clock::now();
  }
  if (const Outcome problem = outcome.get()) throw Error(*problem);
}

}  // namespace

Item await(const Op& op, const Interrupt& interrupt) {
  try {
    return op.result(std::nullopt, interrupt);
  } catch (const Error& error) {
    if (error.code() != Code::kPending) throw;
  }
  op.cancel();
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
  Room room = make_room(runtime, manifest, protocol::Use::kTensor, how);
  copy_together(runtime.copiers(), original, Layout::of(room.tensors), how.interrupt);
  return {std::move(room.tensors), std::move(item.metadata)};
}

Op stage(Runtime& runtime, Item item, const Staging& how, const std::function<Op(Runtime::Staged)>& offer) {
  const auto manifest = std::make_shared<Manifest>(Manifest::of(item.tensors, std::move(item.metadata)));
  const auto original = std::make_shared<Layout>(Layout::of(item.tensors));
  if (!how.copy) return offer({std::move(item.tensors), {manifest, original}});

  Room room = make_room(runtime, *manifest, protocol::Use::kOffer, how);
  try {
    const auto copied = std::make_shared<Layout>(Layout::of(room.tensors));
    copy_together(runtime.copiers(), *original, *copied, how.interrupt);
    return offer({std::move(room.tensors), {manifest, copied}, room.id});
  } catch (...) {
    runtime.cancel(room.id);
    throw;
  }
}

}  // namespace towline
