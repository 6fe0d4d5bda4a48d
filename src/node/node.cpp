#include "towline/node.h"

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

std::vector<Tensor> allocate(Runtime& runtime, const Manifest& manifest, protocol::Use use, protocol::Tag tag,
                             Duration timeout, const Interrupt& interrupt) {
  const std::uint64_t bytes = manifest.placed_bytes();
  if (bytes == 0) {
    runtime.check_open();
    return manifest.place(nowhere(), nullptr);
  }
  const Item slot = await(runtime.reserve({use, bytes, Clock::now() + timeout, std::move(tag)}), interrupt);
  return manifest.place(static_cast<char*>(slot.tensors.front().data), slot.tensors.front().owner);
}

void copy_together(Copiers& copiers, const Layout& source, const Layout& destination) {
  if (source.size() == 0) return;
  const auto ended = std::make_shared<std::promise<Outcome>>();
  auto outcome = ended->get_future();
  const auto job = std::make_shared<CopyJob>(
      CopyJob{std::make_shared<Transfer>(destination, [ended](const Outcome& how) { ended->set_value(how); }),
              [&source](const Layout& to, Range chunk) { copy(source, to, chunk); }});
  copiers.submit(job, true);
  while (job->step()) {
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
  return allocate(usable(), manifest, protocol::Use::kTensor, {}, to_duration(timeout, "timeout"), interrupt)
      .front();
}

Op Node::put(const std::string& key, Item item, const PutOptions& options) {
  if (options.readers < 1) fail(Code::kInvalidArgument, "readers must be 1 or more, not ", options.readers);
  protocol::Offers::Offer offer{tag_of(key, options.group), static_cast<std::uint64_t>(options.readers),
                                to_duration(options.ttl, "ttl")};
  const Duration timeout = to_duration(options.timeout, "timeout");
  Manifest manifest = Manifest::of(item.tensors, std::move(item.metadata));
  Layout layout = Layout::of(item.tensors);
  if (options.copy) {
    auto copies = allocate(usable(), manifest, protocol::Use::kOffer, offer.tag, timeout, options.interrupt);
    const Layout original = std::exchange(layout, Layout::of(copies));
    copy_together(usable().copiers(), original, layout);
    item.tensors = std::move(copies);
  }
  return usable().put(std::move(offer), std::move(item.tensors),
                      {std::move(manifest), std::make_shared<Layout>(std::move(layout))}, options.copy);
}

Op Node::get_async(const std::string& address, const std::string& key, const GetOptions& options) {
  std::vector<Tensor> out = options.out.value_or(std::vector<Tensor>());
  Manifest manifest = Manifest::of(out, {});
  for (const Tensor& tensor : out) {
    if (may_overlap_itself(tensor)) {
      fail(Code::kInvalidArgument, "out has elements that share memory, as a broadcast view does");
    }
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
  std::size_t count = 0;
  for (const auto& operation : usable().cancel({key, group})) count += operation->cancel() ? 1 : 0;
  return count;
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
