// What a caller chooses to do, and its cancels and watches.
#include "caller.h"

namespace towline::sim {
namespace {

Error by_the_caller() { return {Code::kCancelled, "cancelled by the caller"}; }

}  // namespace

Caller::Caller(Process& process, Catalogue& catalogue)
    : process_(process),
      engine_(process.engine()),
      schedule_(process.schedule()),
      catalogue_(catalogue),
      peer_timeout_(to_duration(process.host().options.peer_timeout, "")),
      max_lease_(to_duration(process.host().options.max_lease, "")) {
  process_.on_cancel = [this](const protocol::Filter& filter) { cancelled_.push_back(filter); };
  process_.begin({.verb = "own watch", .on_event = [this](const Event& event) { on_event(event); }},
                 [this](OpId op) { engine_.watch(op, {}); });
  process_.exposures().resize(2);
  expose(0);
  expose(1);
}

void Caller::call_at_random() {
  const std::uint64_t roll = schedule_.below(100);
  if (roll < 15) return put();
  if (roll < 33) return get();
  if (roll < 53) return push();
  if (roll < 68) return take();
  if (roll < 77) return move_raw(true);
  if (roll < 80) return move_raw(false);
  if (roll < 82) return withdraw();
  if (roll < 90) return cancel_one();
  if (roll < 93) return cancel_many();
  if (roll < 95) return watch();
  use_cache();
}

Caller::Name Caller::any_name() {
  const std::uint64_t number = catalogue_.first_key + schedule_.below(3);
  const std::uint64_t pages =
      schedule_.one_in(20) ? schedule_.below(kMostPages + 1) : number % (kMostPages + 1);
  return {"key" + std::to_string(number), pages};
}

std::string Caller::any_group() {
  return schedule_.one_in(2) ? "" : "group" + std::to_string(catalogue_.first_group + schedule_.below(2));
}

std::string Caller::any_content(std::uint64_t pages) {
  return (schedule_.one_in(4) ? "rare" : "common") + std::to_string(pages);
}

std::string Caller::any_address() {
  const Host& host = schedule_.pick(process_.network().hosts());
  return host.address(schedule_.one_in(16));
}

std::vector<std::string> Caller::any_addresses() {
  std::vector<std::string> addresses(schedule_.one_in(2) ? 1 : 1 + schedule_.below(3));
  std::ranges::generate(addresses, [this] { return any_address(); });
  return addresses;
}

Duration Caller::any_timeout() {
  if (schedule_.one_in(10)) return 0s;
  return 1ns + (schedule_.one_in(3) ? schedule_.any_scale(300ms) : schedule_.up_to(1500ms));
}

std::uint64_t Caller::version_of(const std::string& name, std::uint64_t pages, bool is_new) {
  std::uint64_t& latest = catalogue_.latest[name];
  if (is_new || latest == 0) {
    latest = catalogue_.versions.size();
    catalogue_.versions.push_back({name, pages});
  }
  return latest;
}

std::function<bool(const std::string&)> Caller::readiness_from_now(const std::string& key) {
  std::set<std::size_t> already;
  for (const Host& host : process_.network().hosts()) {
    const bool is_ready =
        host.process != nullptr && host.process->engine().state(key) == DeliveryState::kReady;
    if (is_ready) already.insert(host.index);
  }
  return [this, key, already, start = schedule_.now()](const std::string& address) {
    const std::size_t host = process_.network().host_at(address).index;
    const auto latest = catalogue_.ready.find({key, host});
    return already.contains(host) || (latest != catalogue_.ready.end() && latest->second >= start);
  };
}

// The latest are the likeliest to be in mid-transfer.
void Caller::cancel_one() {
  const std::vector<OpId> ops = process_.operations();
  if (ops.empty()) return;
  const OpId op = schedule_.one_in(2) ? ops.back() : schedule_.pick(ops);
  process_.turn([&] { engine_.cancel(op, by_the_caller()); });
  process_.expect_end(op);
}

void Caller::cancel_many() {
  const std::uint64_t kind = schedule_.below(3);
  protocol::Filter filter;
  if (kind != 0) filter.key = "key" + std::to_string(catalogue_.first_key);
  if (kind != 1) filter.group = "group" + std::to_string(catalogue_.first_group);
  schedule_.after(schedule_.any_scale(200ms), [&catalogue = catalogue_, kind] {
    ++(kind == 0 ? catalogue.first_group : catalogue.first_key);
  });
  if (schedule_.one_in(2)) {
    cancelled_.push_back(filter);
    process_.turn([&] { engine_.cancel(filter, by_the_caller()); });
    return;
  }
  const std::vector<std::string> addresses = any_addresses();
  const Duration timeout = any_timeout();
  process_.begin({"cancel", timeout == 0s ? peer_timeout_ : timeout, [](const Outcome&, Entry&) {}},
                 [&](OpId op) { engine_.cancel_at(op, addresses, filter, timeout); });
}

void Caller::watch() {
  const std::vector<std::string> addresses = any_addresses();
  const auto on_event = [this](const Event& event) {
    const std::size_t host = process_.network().host_at(event.address).index;
    require(event.kind != Event::Kind::kReady || catalogue_.ready.contains({event.key, host}),
            "a watch hears only of what has happened");
  };
  const OpId op = process_.begin({.verb = "watch", .allowed = peer_timeout_, .on_event = on_event},
                                 [&](OpId id) { engine_.watch(id, addresses); });
  process_.later(schedule_.up_to(1s),
                 [this, op] { process_.turn([&] { engine_.cancel(op, by_the_caller()); }); });
}

void Caller::on_event(const Event& event) {
  if (event.kind == Event::Kind::kEvicted) schedule_.saw("content was evicted");
  if (event.kind != Event::Kind::kReady) return;
  catalogue_.ready[{event.key, process_.host().index}] = schedule_.now();
  for (const protocol::Filter& filter : cancelled_) {
    require(!filter.matches({event.key, event.group}), "a push that comes after its cancel is refused");
  }
}

}  // namespace towline::sim
