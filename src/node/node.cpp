#include "towline/node.h"

#include <algorithm>
#include <future>

#include "base/address.h"
#include "memory/copy.h"
#include "memory/tensor.h"
#include "node/runtime.h"

namespace towline {
namespace {

protocol::Tag tag_of(const std::string& key, const std::string& group) {
  if (key.empty()) fail(Code::kInvalidArgument, "the key is empty");
  if (key.size() > wire::kMaxKeyBytes) {
    fail(Code::kInvalidArgument, "the key has ", key.size(), " bytes; the limit is ", wire::kMaxKeyBytes);
  }
  return {key, group};
}

// Looks at the first run of each tensor. Strided tensors may rightly interleave, so their extents prove
// nothing.
bool repeats_memory(const Layout& layout) {
  Registry distinct;
  std::uint64_t total = 0;
  for (const Segment& segment : layout.segments()) {
    distinct.add({segment.base, segment.run});
    total += segment.run;
  }
  return distinct.bytes() < total;
}

// An interrupted wait cancels the operation, which may yet turn out to have succeeded.
Item await(const Op& op, const Interrupt& interrupt) {
  try {
    return op.result(std::nullopt, interrupt);
  } catch (const Error& error) {
    if (error.code() != Code::kPending) throw;
  }
  op.cancel();
  return op.result();
}

// Room in the pool for an item. A put that does not get as far as its offer gives up its draft here.
class Room {
 public:
  Room(Runtime& runtime, const Manifest& manifest, protocol::Use use, protocol::Tag tag, Duration timeout,
       const Interrupt& interrupt)
      : runtime_(runtime) {
    const std::uint64_t bytes = manifest.placed_bytes();
    if (bytes == 0) {
      runtime.check_open();
      tensors_ = manifest.place(nowhere(), nullptr);
      return;
    }
    const auto reservation = runtime.reserve({use, bytes, Clock::now() + timeout, std::move(tag)});
    const Tensor slot = await(reservation.op, interrupt).tensors.front();
    tensors_ = manifest.place(static_cast<char*>(slot.data), slot.owner);
    id_ = reservation.id;
  }
  Room(const Room&) = delete;
  Room& operator=(const Room&) = delete;
  ~Room() {
    if (std::uncaught_exceptions() > 0) attempt([this] { runtime_.cancel(id_); });
  }

  protocol::OpId id() const { return id_; }
  std::vector<Tensor> take() { return std::move(tensors_); }

 private:
  Runtime& runtime_;
  protocol::OpId id_ = 0;
  std::vector<Tensor> tensors_;
};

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
    if (interrupt()) job->transfer->end(Error(Code::kCancelled, "the put was interrupted"));
    polled = Clock::now();
  }
  if (const Outcome problem = outcome.get()) throw Error(*problem);
}

}  // namespace

Node::Node(const Options& options) {
  if (const Outcome problem = attempt([&] { runtime_ = Runtime::start(options); })) throw Error(*problem);
}

// In a forked child the control thread's reference is never released, so nothing is torn down.
Node::~Node() {
  attempt([this] { close(Seconds{0}); });
}

const std::string& Node::address() const { return runtime_->address(); }

Tensor Node::empty(const Shape& shape, DType dtype, Seconds timeout, const Interrupt& interrupt) {
  const Manifest manifest = Manifest::of({{.dtype = dtype, .shape = shape}}, {});
  return Room(usable(), manifest, protocol::Use::kTensor, {}, to_duration(timeout, "timeout"), interrupt)
      .take()
      .front();
}

Op Node::put(const std::string& key, Item item, const PutOptions& options) {
  if (options.readers < 1) fail(Code::kInvalidArgument, "readers must be 1 or more, not ", options.readers);
  protocol::Offers::Offer offer{tag_of(key, options.group), static_cast<std::uint64_t>(options.readers),
                                to_duration(options.ttl, "ttl")};
  const Duration timeout = to_duration(options.timeout, "timeout");
  Manifest manifest = Manifest::of(item.tensors, std::move(item.metadata));
  Layout layout = Layout::of(item.tensors);
  std::optional<Room> room;
  if (options.copy) {
    auto copies =
        room.emplace(usable(), manifest, protocol::Use::kOffer, offer.tag, timeout, options.interrupt).take();
    const Layout original = std::exchange(layout, Layout::of(copies));
    copy_together(usable().copiers(), original, layout, options.interrupt);
    item.tensors = std::move(copies);
  }
  return usable().put(std::move(offer), std::move(item.tensors),
                      {std::move(manifest), std::make_shared<Layout>(std::move(layout))},
                      room ? room->id() : 0);
}

Op Node::get_async(const std::string& address, const std::string& key, const GetOptions& options) {
  std::vector<Tensor> out = options.out.value_or(std::vector<Tensor>());
  Manifest manifest = Manifest::of(out, {});
  if (std::ranges::any_of(out, may_overlap_itself) || (out.size() > 1 && repeats_memory(Layout::of(out)))) {
    fail(Code::kInvalidArgument,
         "out has elements that share memory, as a broadcast view or a repeated tensor does");
  }
  return usable().get({Address::of_peer(address).text(), tag_of(key, options.group),
                       to_duration(options.timeout, "timeout"), !options.out},
                      std::move(out), std::move(manifest));
}

Item Node::get(const std::string& address, const std::string& key, const GetOptions& options) {
  return await(get_async(address, key, options), options.interrupt);
}

std::size_t Node::cancel(const std::optional<std::string>& key, const std::optional<std::string>& group) {
  if (!key && !group) fail(Code::kInvalidArgument, "cancel needs a key, a group or both");
  return usable().cancel({key, group});
}

void Node::register_memory(const std::vector<Tensor>& tensors) { usable().register_memory(tensors); }
void Node::unregister_memory(const std::vector<Tensor>& tensors) { usable().unregister_memory(tensors); }
Stats Node::stats() const { return usable().stats(); }

void Node::close(Seconds timeout) {
  if (!runtime_->is_inherited()) runtime_->close(to_duration(timeout, "timeout"));
}

Runtime& Node::usable() const {
  if (runtime_->is_inherited()) {
    fail(Code::kUnavailable, "the node belongs to the parent of this forked process; make a new Node here");
  }
  return *runtime_;
}

}  // namespace towline
