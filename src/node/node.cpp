#include "towline/node.h"

#include <algorithm>

#include "base/address.h"
#include "base/options.h"
#include "node/runtime.h"
#include "node/staging.h"

namespace towline {
namespace {

std::string checked(std::string_view what, const std::string& name, bool may_be_empty = false) {
  if (name.empty() && !may_be_empty) fail(Code::kInvalidArgument, "the ", what, " is empty");
  if (name.size() > wire::kMaxKeyBytes) {
    fail(Code::kInvalidArgument, "the ", what, " has ", name.size(), " bytes; the limit is ",
         wire::kMaxKeyBytes);
  }
  return name;
}

protocol::Tag tag_of(const std::string& key, const std::string& group) {
  return {checked("key", key), checked("group", group, true)};
}

std::vector<std::string> peers_of(const std::vector<std::string>& addresses) {
  if (addresses.empty()) fail(Code::kInvalidArgument, "the list of addresses is empty");
  return checked_ranks(addresses);
}

bool selects_all(const Index& index) {
  return index.kind == Index::Kind::kEllipsis ||
         (index.kind == Index::Kind::kSlice && (index.start == Index::kOpen || index.start == 0) &&
          index.stop == Index::kOpen && index.step == 1);
}

protocol::Filter filter_of(const std::optional<std::string>& key, const std::optional<std::string>& group) {
  if (!key && !group) fail(Code::kInvalidArgument, "cancel needs a key, a group or both");
  if (key) checked("key", *key);
  if (group) checked("group", *group);
  return {key, group};
}

}  // namespace

std::string_view version() { return TOWLINE_VERSION; }

Node::Node(const Options& options) {
  if (const Outcome problem = attempt([&] { runtime_ = Runtime::start(options); })) throw Error(*problem);
}

// In a forked child the control thread's reference is never released, so nothing is torn down.
Node::~Node() {
  attempt([this] { close(Seconds{0}); });
}

const std::string& Node::address() const { return runtime_->address(); }
std::vector<std::string> Node::ranks() const { return usable().ranks(); }
void Node::set_ranks(const std::vector<std::string>& ranks) { usable().set_ranks(checked_ranks(ranks)); }

Tensor Node::empty(const Shape& shape, DType dtype, Seconds timeout, const Interrupt& interrupt) {
  return allocate(usable(), shape, dtype, to_duration(timeout, "timeout"), interrupt);
}

Op Node::put(const std::string& key, Item item, const PutOptions& options) {
  const Time started = Clock::now();
  if (options.readers < 1) fail(Code::kInvalidArgument, "readers must be 1 or more, not ", options.readers);
  const protocol::Offers::Offer offer{tag_of(key, options.group), static_cast<std::uint64_t>(options.readers),
                                      to_duration(options.ttl, "ttl")};
  const Staging how{"put", offer.tag, options.copy, to_duration(options.timeout, "timeout"),
                    options.interrupt};
  return stage(usable(), std::move(item), how, [&](Runtime::Staged staged) {
    staged.began = started;
    return usable().put(offer, std::move(staged));
  });
}

Op Node::get_async(const std::string& address, const std::string& key, const GetOptions& options) {
  check_selection(options.select);
  if (options.out && !options.content.empty())
    fail(Code::kInvalidArgument, "content is cached in the pool, so it cannot go with out");
  if (!options.content.empty() && !std::ranges::all_of(options.select, selects_all)) {
    fail(Code::kInvalidArgument, "content names a whole item, so it cannot go with a select of a part; ",
         "get the part without it, and keep() that under an id of its own");
  }
  return usable().get({.address = Address::canonical(address),
                       .tag = tag_of(key, options.group),
                       .timeout = to_duration(options.timeout, "timeout"),
                       .select = options.select},
                      options.out, checked("content", options.content, true));
}

Item Node::get(const std::string& address, const std::string& key, const GetOptions& options) {
  return await(get_async(address, key, options), options.interrupt);
}

Op Node::push(const std::vector<std::string>& addresses, const std::string& key, Item item,
              const PushOptions& options) {
  const Time started = Clock::now();
  const Staging how{"push", tag_of(key, options.group), options.copy, to_duration(options.timeout, "timeout"),
                    options.interrupt};
  protocol::Pushes::Request request{peers_of(addresses), checked("content", options.content, true), nullptr};
  return stage(usable(), std::move(item), how, [&](Runtime::Staged staged) {
    staged.began = started;
    if (how.timeout != Duration::zero()) {
      request.timeout = std::max(started + how.timeout - Clock::now(), Duration(1));
    }
    return usable().push({how.tag}, std::move(staged), std::move(request));
  });
}

Op Node::take_async(const std::string& key, const TakeOptions& options) {
  return usable().take({checked("key", key), checked("content", options.content, true)}, options);
}

Item Node::take(const std::string& key, const TakeOptions& options) {
  return await(take_async(key, options), options.interrupt);
}

std::optional<Item> Node::lookup(const std::string& content) {
  return usable().lookup(checked("content", content));
}

Item Node::keep(const std::string& content, Item item, Seconds timeout, const Interrupt& interrupt) {
  if (auto resident = usable().find(checked("content", content))) return std::move(*resident);
  const Ties ties = ties_of(item.tensors);
  Item copy = duplicate(usable(), std::move(item),
                        {"keep", {content}, true, to_duration(timeout, "timeout"), interrupt});
  usable().keep(content, copy, ties);
  return copy;
}

DeliveryState Node::status(const std::string& key) const { return usable().status(checked("key", key)); }
std::size_t Node::clear_cache() { return usable().clear_cache(); }

Watch Node::watch() { return usable().watch({}).first; }

Watch Node::watch(const std::vector<std::string>& addresses, const Interrupt& interrupt) {
  const auto [watch, starting] = usable().watch(peers_of(addresses));
  await(starting, interrupt);
  return watch;
}

std::size_t Node::cancel(const std::optional<std::string>& key, const std::optional<std::string>& group) {
  return usable().cancel(filter_of(key, group));
}

Op Node::cancel_at(const std::vector<std::string>& addresses, const std::optional<std::string>& key,
                   const std::optional<std::string>& group, Seconds timeout) {
  return usable().cancel_at(peers_of(addresses), filter_of(key, group), to_duration(timeout, "timeout"));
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
