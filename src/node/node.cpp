#include "towline/node.h"

#include "base/options.h"
#include "node/event_queue.h"
#include "node/stream_end.h"

namespace towline {
namespace {

// Returns once the call has its room in the pool, and has copied its source there.
Op start_and_stage(Runtime& runtime, Call call, const Interrupt& interrupt) {
  const bool stages = call.stages;
  Op op = runtime.start(std::move(call), stages);
  if (stages) Completion::of(op).await_staging(interrupt);
  return op;
}

Watch start_watch(Runtime& runtime, const std::vector<std::string>* addresses, const Interrupt& interrupt) {
  const auto queue = std::make_shared<EventQueue>();
  const std::shared_ptr<EventQueue> writer(queue.get(), [queue](EventQueue* /*same*/) { queue->end(); });
  Call call = calls::watch(addresses, [writer, own = runtime.address()](Event event) {
    if (event.address.empty()) event.address = own;
    writer->add(std::move(event));
  });
  const Op started = runtime.start(std::move(call));
  Watch watch =
      EventQueue::handle(queue, [weak = runtime.weak_from_this(), id = Completion::of(started).id()] {
        if (const auto alive = weak.lock(); alive && !alive->is_inherited()) alive->cancel(id);
      });
  Completion::of(started).await(interrupt);
  return watch;
}

}  // namespace

std::string_view version() { return TOWLINE_VERSION; }

Node::Node(const Options& options) {
  if (const Outcome problem = attempt([&] { runtime_ = Runtime::open(options); })) throw Error(*problem);
}

// In a forked child the control thread's reference is never released, so nothing is torn down.
Node::~Node() {
  attempt([this] { close(Seconds{0}); });
}

const std::string& Node::address() const { return runtime_->address(); }

std::vector<std::string> Node::ranks() const { return usable().ranks(); }

void Node::set_ranks(const std::vector<std::string>& ranks) { usable().set_ranks(checked_ranks(ranks)); }

Tensor Node::empty(const Shape& shape, DType dtype, Seconds timeout, const Interrupt& interrupt) {
  return start_and_stage(usable(), calls::empty(shape, dtype, timeout), interrupt).result().tensors.front();
}

Op Node::put(const std::string& key, Item item, const PutOptions& options) {
  return start_and_stage(usable(), calls::put(key, std::move(item), options), options.interrupt);
}

Op Node::put_async(const std::string& key, Item item, const PutOptions& options) {
  return usable().start(calls::put(key, std::move(item), options));
}

Op Node::get_async(const std::string& address, const std::string& key, GetOptions options) {
  return usable().start(calls::get(address, key, std::move(options)));
}

Item Node::get(const std::string& address, const std::string& key, const GetOptions& options) {
  return Completion::of(get_async(address, key, options)).await(options.interrupt);
}

Op Node::describe_async(const std::string& address, const std::string& key, Seconds timeout) {
  return usable().start(calls::describe(address, key, timeout));
}

Item Node::describe(const std::string& address, const std::string& key, Seconds timeout,
                    const Interrupt& interrupt) {
  return Completion::of(describe_async(address, key, timeout)).await(interrupt);
}

StreamWriter Node::open_stream(const std::string& key, const StreamOptions& options) {
  return StreamEnd::writer(usable(), calls::stream(key, options));
}

StreamReader Node::read_stream(const std::string& address, const std::string& key, const std::string& group) {
  return StreamEnd::reader(usable(), calls::follow(address, key, group));
}

Op Node::push_async(const std::vector<std::string>& addresses, const std::string& key, Item item,
                    const PushOptions& options) {
  return usable().start(calls::push(addresses, key, std::move(item), options));
}

Op Node::push(const std::vector<std::string>& addresses, const std::string& key, Item item,
              const PushOptions& options) {
  return start_and_stage(usable(), calls::push(addresses, key, std::move(item), options), options.interrupt);
}

Op Node::take_async(const std::string& key, TakeOptions options) {
  return usable().start(calls::take(key, std::move(options)));
}

Item Node::take(const std::string& key, const TakeOptions& options) {
  return Completion::of(take_async(key, options)).await(options.interrupt);
}

std::optional<Item> Node::lookup(const std::string& content, const std::string& group) {
  const Op op = usable().start(calls::lookup(content, group));
  Item item = op.result();
  return Completion::of(op).number() > 0 ? std::optional(std::move(item)) : std::nullopt;
}

Item Node::keep(const std::string& content, Item item, Seconds timeout, const Interrupt& interrupt,
                const std::string& group) {
  return start_and_stage(usable(), calls::keep(content, std::move(item), timeout, group), interrupt).result();
}

DeliveryState Node::status(const std::string& key) const {
  calls::checked_name("key", key);
  return usable().with_state(
      [&](const protocol::State& state) { return state.deliveries.state(key, state.now); });
}

std::size_t Node::clear_cache() { return usable().clear_cache(); }

Watch Node::watch() { return start_watch(usable(), nullptr, {}); }

Watch Node::watch(const std::vector<std::string>& addresses, const Interrupt& interrupt) {
  return start_watch(usable(), &addresses, interrupt);
}

std::size_t Node::cancel(const std::optional<std::string>& key, const std::optional<std::string>& group) {
  return usable().cancel(calls::filter_of(key, group));
}

Op Node::cancel_at(const std::vector<std::string>& addresses, const std::optional<std::string>& key,
                   const std::optional<std::string>& group, Seconds timeout) {
  return usable().start(calls::cancel_at(addresses, calls::filter_of(key, group), timeout));
}

void Node::register_memory(const std::vector<Tensor>& tensors) { usable().register_memory(tensors); }

void Node::unregister_memory(const std::vector<Tensor>& tensors) { usable().unregister_memory(tensors); }

Raw Node::raw() const { return Raw(runtime_); }

Stats Node::stats() const { return usable().stats(); }

void Node::close(Seconds timeout, const Interrupt& interrupt) {
  if (!runtime_->is_inherited()) runtime_->close(to_duration(timeout, "timeout"), interrupt);
}

Runtime& Node::usable() const { return runtime_->usable(); }

}  // namespace towline
