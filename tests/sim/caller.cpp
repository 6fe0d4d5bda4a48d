#include "caller.h"

namespace towline::sim {

Caller::Caller(Ledger& ledger, Catalogue& catalogue)
    : ledger_(ledger), process_(ledger.process()), schedule_(process_.schedule()), catalogue_(catalogue) {
  process_.on_cancel = [this](const protocol::Filter& filter) { cancelled_.push_back(filter); };
  ledger_.start({.verb = "watch", .is_spared = true},
                calls::watch(nullptr, [this](const Event& event) { on_event(event); }));
}

void Caller::call_at_random() {
  const std::uint64_t roll = schedule_.below(86);
  if (roll < 15) return put();
  if (roll < 33) return get();
  if (roll < 53) return push();
  if (roll < 68) return take();
  if (roll < 76) return ledger_.cancel_any();
  if (roll < 79) return cancel_many();
  roll < 81 ? watch() : use_cache();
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

std::vector<std::string> Caller::any_addresses() {
  std::vector<std::string> addresses(schedule_.one_in(2) ? 1 : 1 + schedule_.below(3));
  std::ranges::generate(addresses, [this] { return ledger_.any_address(); });
  return addresses;
}

std::function<bool(const std::string&)> Caller::readiness_from_now(const std::string& key) {
  std::set<std::size_t> already;
  for (const Host& host : process_.network().hosts()) {
    if (host.process != nullptr &&
        host.process->state().deliveries.state(key, host.process->clock()) == DeliveryState::kReady)
      already.insert(host.index);
  }
  return [this, key, already, start = schedule_.now()](const std::string& address) {
    const std::size_t host = process_.network().host_at(address).index;
    const auto latest = catalogue_.ready.find({key, host});
    return already.contains(host) || (latest != catalogue_.ready.end() && latest->second >= start);
  };
}

// The bytes lie in the caller's memory, in a copy in the pool, or in a tensor of the pool that is lent.
void Caller::with_source(std::uint64_t version, const std::function<void(Source)>& offer) {
  const std::uint64_t pages = catalogue_.versions[version].pages;
  if (!schedule_.one_in(5)) {
    Buffer& buffer = catalogue_.buffer(version, pages);
    return offer({{{buffer.tensor()}, std::to_string(version)}, &buffer, schedule_.one_in(2)});
  }
  const Duration timeout = ledger_.any_timeout();
  const auto on_status = [=, this](const Status& status) {
    if (status.error) return;
    Span::of(status.item).fill(version);
    process_.later(schedule_.any_scale(20ms), [=, tensors = status.item.tensors] {
      offer({{tensors, std::to_string(version)}, nullptr, false});
    });
  };
  ledger_.start({"empty", timeout, on_status},
                calls::empty({static_cast<std::int64_t>(pages * kPage)}, {}, timeout));
}

void Caller::put() {
  const Name name = any_name();
  const std::uint64_t version = catalogue_.version_of(name.key, name.pages);
  with_source(version, [=, this](Source source) {
    const std::uint64_t readers = schedule_.one_in(2) ? 1 : 1 + schedule_.below(3);
    const Duration ttl = ledger_.any_timeout();
    const Duration timeout = ledger_.any_timeout();
    PutOptions options{static_cast<std::int64_t>(readers), ttl, source.is_copied, timeout, any_group()};
    std::uint64_t written = name.pages;
    if (source.buffer != nullptr && !source.is_copied && name.pages > 0 && schedule_.one_in(2)) {
      options.ready = (written = schedule_.below(name.pages)) * kPage;
      for (std::uint64_t page = written; page < name.pages; ++page) source.buffer->write(kUnwritten, page);
    }
    const auto on_status = [=, this](const Status& status) {
      require(status.error || catalogue_.versions[version].reads >= readers,
              "a put is done only when all have read");
    };
    const OpId id = ledger_.start({"put", source.is_copied ? timeout : ttl, on_status, source.buffer},
                                  calls::put(name.key, std::move(source.item), options));
    if (options.ready) grow(id, *source.buffer, version, written);
  });
}

void Caller::grow(OpId put, Buffer& buffer, std::uint64_t version, std::uint64_t page) {
  process_.later(schedule_.any_scale(600ms), [=, this, &buffer] {
    const Op* op = ledger_.find(put);
    if (op == nullptr || page == buffer.count) return;
    buffer.write(version, page);
    Op(*op).set_ready((page + 1) * kPage);
    grow(put, buffer, version, page + 1);
  });
}

void Caller::push() {
  const Name name = any_name();
  const std::string content = schedule_.one_in(2) ? any_content(name.pages) : "";
  const std::uint64_t version =
      content.empty() ? catalogue_.version_of("pushed " + name.key, name.pages, schedule_.one_in(3))
                      : catalogue_.version_of(content, name.pages, false);
  with_source(version, [=, this](Source source) {
    const auto on_status = [this, was_ready = readiness_from_now(name.key)](const Status& status) {
      const std::vector<RankResult> ranks = status.op ? status.op->ranks() : std::vector<RankResult>();
      require(status.error || !ranks.empty(), "a push that is done has ranks");
      for (const RankResult& rank : ranks) {
        require(rank.error ? status.error.has_value() : was_ready(rank.address),
                "promise 2: a push is done only where it has been ready");
        if (!rank.error && !rank.copied) schedule_.saw("a push was shared");
      }
      if (!status.error && ranks.size() > 1) schedule_.saw("a push reached several ranks");
    };
    const Duration timeout = ledger_.any_timeout();
    const PushOptions options{content, source.is_copied, timeout, any_group()};
    const Duration allowed = timeout == 0s && !source.is_copied ? process_.state().max_lease : timeout;
    Call call = calls::push(any_addresses(), name.key, std::move(source.item), options);
    ledger_.start({"push", allowed, on_status, source.buffer}, std::move(call));
  });
}

// A tensor in the pool is kept for a while, and must not change.
Expectation Caller::receiver(std::string_view verb, const Name& name, Duration allowed,
                             std::optional<std::vector<Tensor>>* out) {
  Buffer* buffer = out != nullptr ? &catalogue_.buffer(kBlank, name.pages) : nullptr;
  if (out != nullptr) *out = {buffer->tensor()};
  const auto on_status = [this, verb, buffer, key = name.key](const Status& status) {
    if (status.error || (verb == "lookup" && status.item.tensors.empty())) return;
    check_received(verb, key, status.item);
    if (buffer != nullptr)
      return require(Span::of(status.item).data == buffer->data, "an item lands in its out");
    process_.later(schedule_.any_scale(1s), [item = status.item] {
      require(Span::of(item).holds(std::stoul(item.metadata)) || Span::of(item).holds(kChanged),
              "promise 2: a tensor that is held does not change");
    });
  };
  return {verb, allowed, on_status, buffer};
}

void Caller::check_received(std::string_view verb, const std::string& key, const Item& item) {
  const std::uint64_t number =
      to_integer(item.metadata.substr(0, item.metadata.find(kSparedMark))).value_or(kBlank);
  Catalogue::Version& version = catalogue_.versions.at(number);
  require(Span::of(item).count == version.pages && Span::of(item).holds(number),
          "promise 2: done means exact");
  const bool is_content = version.name.find("key") == std::string::npos;
  require(verb == "take" ? is_content || version.name == "pushed " + key : version.name == key,
          "promise 2: an item comes under its own name");
  ++version.reads;
  if (verb == "lookup") schedule_.saw("a lookup found its content");
}

// Now and then the caller has gone by the time that its item comes.
void Caller::receive(Expectation expectation, Call call, bool may_be_given_back) {
  expectation.on_status = [=, this, verb = expectation.verb,
                           check = expectation.on_status](const Status& status) {
    check(status);
    if (status.error) return;
    if (may_be_given_back && given_back_.contains(status.item.metadata))
      schedule_.saw(cat("a ", verb, " had an item that was given back"));
    if (!schedule_.one_in(6)) {
      if (!status.item.tensors.front().read_only && schedule_.one_in(2)) Span::of(status.item).fill(kChanged);
      return;
    }
    given_back_.insert(status.item.metadata);
    Completion::of(*status.op).give_back();
  };
  ledger_.start(std::move(expectation), std::move(call));
}

// A store also serves its content by name.
void Caller::get() {
  Name name = any_name();
  const bool is_content = schedule_.one_in(8);
  if (is_content) name.key = any_content(name.pages);
  const Duration timeout = ledger_.any_timeout();
  GetOptions options{.timeout = timeout, .group = any_group()};
  Expectation expectation = receiver("get", name, timeout == 0s ? process_.state().peer_timeout : timeout,
                                     schedule_.one_in(2) ? &options.out : nullptr);
  if (is_content && !options.out && schedule_.one_in(2)) options.content = name.key;
  receive(std::move(expectation), calls::get(ledger_.any_address(), name.key, options),
          process_.state().returned.find(name.key) != nullptr);
}

void Caller::take() {
  const Name name = any_name();
  const Duration timeout = ledger_.any_timeout();
  TakeOptions options{.timeout = timeout, .content = schedule_.one_in(10) ? any_content(name.pages) : ""};
  Expectation expectation = receiver("take", name, timeout, schedule_.one_in(2) ? &options.out : nullptr);
  const auto* line = process_.state().deliveries.line(name.key);
  receive(std::move(expectation), calls::take(name.key, options),
          line != nullptr && !line->deliveries.empty() && line->deliveries.front()->returned_turn != 0);
}

void Caller::use_cache() {
  const std::uint64_t pages = 1 + schedule_.below(kMostPages);
  const Name name{any_content(pages), pages};
  if (schedule_.one_in(6)) return void(process_.turn([&] { return process_.engine().clear_cache(); }));
  if (schedule_.one_in(2))
    return void(ledger_.start(receiver("lookup", name, 0s, nullptr), calls::lookup(name.key)));
  const std::uint64_t version = catalogue_.version_of(name.key, pages, false);
  const Duration timeout = ledger_.any_timeout();
  Expectation expectation = receiver("keep", name, timeout, nullptr);
  const Buffer& source = *(expectation.buffer = &catalogue_.buffer(version, pages));
  ledger_.start(std::move(expectation),
                calls::keep(name.key, {{source.tensor()}, std::to_string(version)}, timeout));
}

void Caller::cancel_many() {
  const std::uint64_t kind = schedule_.below(3);
  protocol::Filter filter;
  if (kind != 0) filter.key = "key" + std::to_string(catalogue_.first_key);
  if (kind != 1) filter.group = "group" + std::to_string(catalogue_.first_group);
  schedule_.after(schedule_.any_scale(200ms), [&catalogue = catalogue_, kind] {
    ++(kind == 0 ? catalogue.first_group : catalogue.first_key);
  });
  protocol::State& state = process_.state();
  if (schedule_.one_in(2)) {
    return process_.turn([&] {
      process_.engine().cancel(filter, state.ops.find(filter), protocol::by_the_caller());
      state.sweep({}, nullptr, [this, filter] { cancelled_.push_back(filter); });
    });
  }
  const Duration timeout = ledger_.any_timeout();
  ledger_.start({"cancel", timeout == 0s ? state.peer_timeout : timeout},
                calls::cancel_at(any_addresses(), filter, timeout));
}

void Caller::watch() {
  const std::vector<std::string> addresses = any_addresses();
  const auto on_event = [this](const Event& event) {
    const std::size_t host = process_.network().host_at(event.address).index;
    require(event.kind != Event::Kind::kReady || catalogue_.ready.contains({event.key, host}),
            "a watch hears only of what has happened");
  };
  const OpId id = ledger_.start({"watch", process_.state().peer_timeout}, calls::watch(&addresses, on_event));
  process_.later(schedule_.up_to(1s), [this, id] { process_.cancel(id); });
}

void Caller::on_event(const Event& event) {
  if (event.kind == Event::Kind::kEvicted) schedule_.saw("content was evicted");
  if (event.kind != Event::Kind::kReady || !process_.is_alive()) return;
  catalogue_.ready[{event.key, process_.host().index}] = schedule_.now();
  for (const protocol::Filter& filter : cancelled_)
    require(!filter.matches({event.key, event.group}), "a push that comes after its cancel is refused");
}

}  // namespace towline::sim
