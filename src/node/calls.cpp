// The turns that callers take.
#include "memory/destination.h"
#include "memory/occupancy.h"
#include "node/runtime.h"
#include "node/turn.h"

namespace towline {
namespace {

Error cancelled() { return {Code::kCancelled, "cancelled by the caller"}; }

}  // namespace

Runtime::Started Runtime::reserve(const protocol::Reservation& request, std::string_view verb) {
  return begin({verb, request.tag.key}, [&](protocol::OpId op) { engine_.reserve(op, request); });
}

Op Runtime::put(protocol::Offers::Offer offer, Staged item) {
  const protocol::OpId draft = item.draft;
  return begin(entry_of("put", offer, std::move(item)),
               [&](protocol::OpId op) { engine_.put(op, std::move(offer), draft); })
      .op;
}

Op Runtime::push(protocol::Offers::Offer offer, Staged item, protocol::Pushes::Request request) {
  const protocol::OpId draft = item.draft;
  request.manifest = item.source.manifest;
  return begin(entry_of("push", offer, std::move(item)),
               [&](protocol::OpId op) { engine_.push(op, std::move(offer), std::move(request), draft); })
      .op;
}

Op Runtime::get(protocol::Pulls::Request request, const std::optional<std::vector<Tensor>>& out,
                const std::string& content) {
  Entry entry = entry_of("get", request.tag.key, out);
  entry.address = "from " + request.address;
  entry.content = content;
  request.into_pool = entry.into_pool;
  if (request.timeout == Duration::zero()) entry.dependency.limit(request.timeout);
  // An offer may be replaced, so its item is kept no longer than the get itself might have taken.
  entry.result.receipt = std::make_shared<protocol::Receipt>(
      protocol::Receipt{request.address, request.tag, content, request.select,
                        std::min(std::max(request.timeout, protocol::kFenceTimeout), delivery_ttl())});
  const Manifest* wanted = entry.memory.manifest.get();
  return begin(std::move(entry),
               [&](protocol::OpId op) { engine_.get(op, std::move(request), content, wanted); })
      .op;
}

Op Runtime::take(protocol::Takes::Take take, const TakeOptions& options) {
  const Duration timeout = to_duration(options.timeout, "timeout");
  Entry entry = entry_of("take", take.key, options.out, options.exclusive);
  entry.result.receipt =
      std::make_shared<protocol::Receipt>(protocol::Receipt{.tag = {take.key}, .ttl = delivery_ttl()});
  take.out = entry.memory.manifest;
  entry.dependency.limit(timeout);  // The protocol stretches the deadline once a delivery is there.
  return begin(std::move(entry),
               [&](protocol::OpId op) {
                 take.deadline = now_ + timeout;
                 engine_.take(op, std::move(take));
               })
      .op;
}

std::optional<Item> Runtime::lookup(const std::string& content) {
  std::optional<Item> item = find(content);
  const Turn turn(*this);
  engine_.count_lookup(item.has_value());
  return item;
}

std::optional<Item> Runtime::find(const std::string& content) {
  std::optional<Op> found;
  {
    const Turn turn(*this);
    const protocol::OpId op = engine_.new_id();
    if (engine_.lookup(op, content)) found = add(op, entry_of("lookup", content, std::nullopt));
  }
  return found ? std::optional(found->result()) : std::nullopt;
}

void Runtime::keep(const std::string& content, Item& item, const Ties& ties) {
  const Turn turn(*this);
  engine_.check_open();
  shelve(content, item, ties);
}

Op Runtime::cancel_at(const std::vector<std::string>& addresses, protocol::Filter filter, Duration timeout) {
  return begin({"cancel", filter.key.value_or(filter.group.value_or(""))},
               [&](protocol::OpId op) { engine_.cancel_at(op, addresses, std::move(filter), timeout); })
      .op;
}

std::pair<Watch, Op> Runtime::watch(const std::vector<std::string>& addresses) {
  const auto events = std::make_shared<EventQueue>();
  Started started =
      begin({.verb = "watch", .events = events}, [&](protocol::OpId op) { engine_.watch(op, addresses); });
  const auto stop = [weak = weak_from_this(), op = started.id] {
    enter(weak, [op](Runtime& self) { self.engine_.cancel(op, cancelled()); });
  };
  return {EventQueue::handle(events, stop), std::move(started.op)};
}

void Runtime::cancel(protocol::OpId op) {
  const Turn turn(*this);
  engine_.cancel(op, cancelled());
}

std::size_t Runtime::cancel(const protocol::Filter& filter) {
  std::size_t count = 0;
  std::vector<std::shared_ptr<Operation>> ending;
  {
    const Turn turn(*this);
    const auto [ops, deliveries] = engine_.cancel(filter, cancelled());
    for (const protocol::OpId op : ops) {
      if (entries_.contains(op)) ending.push_back(entries_.at(op).operation);
    }
    // Those without an entry are still copying into the pool, and will not be offered.
    count = deliveries + ops.size() - ending.size();
  }
  for (const auto& operation : ending) count += operation->cancel() ? 1 : 0;
  return count;
}

DeliveryState Runtime::status(const std::string& key) {
  const Turn turn(*this);
  return engine_.state(key);
}

std::size_t Runtime::clear_cache() {
  const Turn turn(*this);
  return engine_.clear_cache();
}

std::vector<std::string> Runtime::ranks() {
  const Turn turn(*this);
  engine_.check_open();
  return network_->ranks();
}

void Runtime::set_ranks(std::vector<std::string> ranks) {
  const Turn turn(*this);
  engine_.check_open();
  network_->set_ranks(std::move(ranks));
}

void Runtime::check_open() {
  const Turn turn(*this);
  engine_.check_open();
}

Runtime::Entry Runtime::entry_of(std::string_view verb, protocol::Offers::Offer& offer, Staged item) const {
  std::shared_ptr<void> occupancy;
  if (item.draft == 0) {
    occupancy = occupy({verb, offer.tag.key, false, item.source.manifest, *item.source.layout}, item.tensors);
    if (const auto pool = weak_pool_.lock()) {
      offer.lent = pool->part_of(*item.source.layout);
      item.source.layout = std::make_shared<Layout>(pool->locate(*item.source.layout));
    }
  } else {
    offer.copy = PoolRoom::of(item.tensors.front().owner).slot;
  }
  return {.verb = verb,
          .key = offer.tag.key,
          .tensors = std::move(item.tensors),
          .memory = std::move(item.source),
          .occupancy = std::move(occupancy),
          .dependency = std::move(item.dependency),
          .began = item.began};
}

Runtime::Entry Runtime::entry_of(std::string_view verb, const std::string& key,
                                 const std::optional<std::vector<Tensor>>& out, bool is_exclusive) {
  Entry entry{.verb = verb, .key = key, .receives = true, .into_pool = !out};
  if (!out) return entry;
  entry.tensors = *out;
  entry.memory = {std::make_shared<Manifest>(Manifest::of(*out, {})),
                  std::make_shared<Layout>(Layout::of(*out))};
  check_destination(*out);
  if (is_exclusive)
    entry.occupancy = occupy({verb, key, true, entry.memory.manifest, *entry.memory.layout}, *out);
  if (const auto pool = weak_pool_.lock())
    entry.memory.layout = std::make_shared<Layout>(pool->locate(*entry.memory.layout));
  entry.result.is_in_out = true;
  entry.dependency = dependency_of(*out);
  return entry;
}

Runtime::Started Runtime::begin(Entry entry, const std::function<void(protocol::OpId)>& announce) {
  const Turn turn(*this);
  const protocol::OpId op = engine_.new_id();
  if (const Outcome problem = attempt([&] { announce(op); })) throw blame(entry, *problem);
  return {op, add(op, std::move(entry))};
}

Op Runtime::add(protocol::OpId op, Entry entry) {
  entry.operation = std::make_shared<Operation>(weak_from_this(), op);
  if (entry.result.receipt) entry.result.receipt->turn = op;
  if (entry.began == Time()) entry.began = now_;
  if (entry.is_raw) entry.memory.layout = located(entry.memory.layout);
  Entry& added = entries_.emplace(op, std::move(entry)).first->second;
  wait_for_streams(op, added);
  return Operation::handle(added.operation);
}

}  // namespace towline
