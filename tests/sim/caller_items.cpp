// A caller's puts, gets, pushes and takes.
#include "caller.h"

namespace towline::sim {
namespace {

bool frees_the_buffer(const Outcome& outcome) { return !outcome || outcome->code() != Code::kUnfenced; }

// A source without a slot is the caller's own memory.
void reuse_source(const Outcome& outcome, const Entry& entry) {
  if (!entry.slot && frees_the_buffer(outcome)) entry.memory.buffer->reuse();
}

}  // namespace

void Caller::reserve(protocol::Reservation request, const std::function<void(OpId, Entry&)>& then) {
  const Duration timeout = any_timeout();
  request.deadline = process_.clock() + timeout;
  const auto id = std::make_shared<OpId>();
  const auto on_finish = [=, this](const Outcome& outcome, Entry& entry) {
    if (outcome) return;
    process_.later(schedule_.any_scale(20ms),
                   [=, this, room = Entry{.verb = "", .memory = entry.memory, .slot = entry.slot}]() mutable {
                     then(*id, room);
                     room = {};
                     process_.turn([] {});
                   });
  };
  process_.begin({"reserve", request.replaces ? protocol::kFenceTimeout : timeout, on_finish},
                 [&](OpId op) { engine_.reserve(*id = op, request); });
}

// The bytes lie in the caller's memory, in a copy in the pool, or in a tensor of the pool that is lent.
void Caller::stage(std::string_view verb, const protocol::Tag& tag, std::uint64_t version,
                   const std::function<void(Staged)>& offer) {
  const std::uint64_t pages = catalogue_.versions[version].pages;
  const Staged staged{{.verb = verb, .manifest = manifest_of(version, pages)}, {tag}};
  const std::uint64_t way = pages == 0 ? 0 : schedule_.below(5);
  if (way < 2) {
    Staged own = staged;
    own.entry.memory = Span::of(pages_of(version, pages));
    return offer(std::move(own));
  }
  const bool copies = way < 4;
  reserve({copies ? protocol::Use::kOffer : protocol::Use::kTensor,
           pages * kPage,
           {},
           tag,
           copies && verb == "put"},
          [=](OpId reservation, Entry& room) {
            Staged pooled = staged;
            (pooled.entry.memory = room.memory).write(pages_of(version, pages));
            pooled.entry.slot = room.slot;
            if (copies) std::tie(pooled.draft, pooled.offer.copy) = std::pair(reservation, room.slot->slot);
            if (!copies) std::ranges::copy(room.slot->slot.extents(), std::back_inserter(pooled.offer.lent));
            offer(std::move(pooled));
          });
}

void Caller::put() {
  const Name name = any_name();
  const std::uint64_t version = version_of(name.key, name.pages, true);
  stage("put", {name.key, any_group()}, version, [this, version](Staged staged) {
    const std::uint64_t readers = staged.offer.readers = 1 + schedule_.below(2) * schedule_.below(3);
    staged.offer.ttl = any_timeout();
    staged.entry.allowed = staged.offer.ttl;
    staged.entry.on_finish = [=, this](const Outcome& outcome, Entry& entry) {
      require(outcome || catalogue_.versions[version].reads >= readers,
              "a put is done only when all have read");
      reuse_source(outcome, entry);
    };
    process_.begin(std::move(staged.entry), [&](OpId op) { engine_.put(op, staged.offer, staged.draft); });
  });
}

void Caller::push() {
  const Name name = any_name();
  const std::string content = schedule_.one_in(2) ? any_content(name.pages) : "";
  const std::uint64_t version = content.empty()
                                    ? version_of("pushed " + name.key, name.pages, schedule_.one_in(3))
                                    : version_of(content, name.pages, false);
  stage("push", {name.key, any_group()}, version, [=, this](Staged staged) {
    const protocol::Pushes::Request request{any_addresses(), content, staged.entry.manifest, any_timeout()};
    staged.entry.allowed = request.timeout == 0s ? max_lease_ : request.timeout;
    staged.entry.on_finish = [this, was_ready = readiness_from_now(name.key)](const Outcome& outcome,
                                                                              Entry& entry) {
      require(outcome || !entry.ranks.empty(), "a push that is done has ranks");
      for (const RankResult& rank : entry.ranks) {
        require(rank.error ? outcome.has_value() : was_ready(rank.address),
                "promise 2: a push is done only where it has been ready");
        if (!rank.error && !rank.copied) schedule_.saw("a push was shared");
      }
      if (!outcome && entry.ranks.size() > 1) schedule_.saw("a push reached several ranks");
      reuse_source(outcome, entry);
    };
    process_.begin(std::move(staged.entry),
                   [&](OpId op) { engine_.push(op, staged.offer, request, staged.draft); });
  });
}

// A tensor in the pool is kept for a while, and must not change.
Entry Caller::receiver(std::string_view verb, const Name& name, Duration allowed, bool into_pool) {
  Entry made{.verb = verb, .allowed = allowed, .receives = true, .into_pool = into_pool};
  if (!into_pool)
    std::tie(made.memory, made.manifest) = std::pair(Span::of(Pages(name.pages)), manifest_of(0, name.pages));
  made.receipt = std::make_shared<protocol::Receipt>(
      protocol::Receipt{.tag = {name.key}, .ttl = 500ms, .turn = engine_.new_id()});
  made.on_finish = [this, key = name.key](const Outcome& outcome, Entry& entry) {
    if (!outcome) check_received(key, entry);
    if (!entry.into_pool && frees_the_buffer(outcome)) entry.memory.buffer->reuse();
    if (outcome || !entry.into_pool) return;
    process_.later(schedule_.any_scale(1s),
                   [this, slot = entry.slot, memory = entry.memory, was = entry.memory.read()]() mutable {
                     require(memory.read() == was, "promise 2: a tensor that is held does not change");
                     process_.turn([&] { slot.reset(); });
                   });
  };
  return made;
}

void Caller::check_received(const std::string& key, const Entry& entry) {
  const std::uint64_t number = std::stoul(entry.metadata);
  Catalogue::Version& version = catalogue_.versions.at(number);
  require(entry.memory.read() == pages_of(number, version.pages), "promise 2: done means exact");
  const bool is_content = version.name.find("key") == std::string::npos;
  require(entry.verb == "take" ? is_content || version.name == "pushed " + key : version.name == key,
          "promise 2: an item comes under its own name");
  ++version.reads;
}

// A store also serves its content by name.
void Caller::get() {
  Name name = any_name();
  if (schedule_.one_in(8)) name.key = any_content(name.pages);
  const protocol::Pulls::Request request{
      any_address(), {name.key, any_group()}, any_timeout(), schedule_.one_in(2)};
  const Duration allowed = request.timeout == 0s ? peer_timeout_ : request.timeout;
  Entry entry = receiver("get", name, allowed, request.into_pool);
  std::tie(entry.receipt->address, entry.receipt->tag) = std::tie(request.address, request.tag);
  const Manifest* out = entry.manifest.get();
  process_.begin(std::move(entry), [&](OpId op) { engine_.get(op, request, "", out); });
}

void Caller::take() {
  const Name name = any_name();
  const Duration timeout = any_timeout();
  Entry entry = receiver("take", name, timeout, schedule_.one_in(2));
  const protocol::Takes::Take take{name.key, schedule_.one_in(10) ? any_content(name.pages) : "",
                                   entry.manifest, process_.clock() + timeout};
  process_.begin(std::move(entry), [&](OpId op) { engine_.take(op, take); });
}

void Caller::use_cache() {
  const std::uint64_t pages = 1 + schedule_.below(kMostPages);
  const std::string content = any_content(pages);
  if (schedule_.one_in(6)) return process_.turn([&] { engine_.clear_cache(); });
  if (schedule_.one_in(2)) {
    process_.begin(receiver("lookup", {content, pages}, 0s, true), [&](OpId op) {
      if (!engine_.lookup(op, content)) fail(Code::kNotFound, "not resident");
    });
    return;
  }
  const std::uint64_t version = version_of(content, pages, false);
  reserve({protocol::Use::kTensor, pages * kPage, {}, {content}},
          [=, this](OpId /*reservation*/, Entry& room) {
            room.memory.write(pages_of(version, pages));
            process_.turn([&] {
              if (!attempt([&] { engine_.check_open(); }))
                engine_.shelve(content, manifest_of(version, pages), room.slot->slot);
            });
          });
}

void Caller::join_a_crowd(const std::deque<Host>& ranks) {
  constexpr std::uint64_t kPages = 3;
  constexpr Duration kAmple = 30s;
  const auto succeeding = [this](Entry entry) {
    entry.is_spared = true;
    entry.on_finish = [this, check = entry.on_finish](const Outcome& outcome, Entry& ended) {
      require(!outcome, "promise 3: pushes that compete for room do not deadlock");
      check(outcome, ended);
      schedule_.saw("a crowd's call passed");
    };
    return entry;
  };
  const auto key_of = [](const Host& host) { return "crowd key of " + host.address(); };
  const std::string own = key_of(process_.host());
  const std::uint64_t version = version_of("pushed " + own, kPages, true);
  protocol::Pushes::Request request{{}, "", manifest_of(version, kPages), kAmple};
  for (const Host& rank : ranks) request.addresses.push_back(rank.address());
  process_.begin(
      succeeding({"push", kAmple, reuse_source, Span::of(pages_of(version, kPages)), request.manifest}),
      [&](OpId op) { engine_.push(op, {{own}}, request); });
  for (const Host& rank : ranks) {
    process_.begin(succeeding(receiver("take", {key_of(rank), kPages}, kAmple, true)), [&](OpId op) {
      engine_.take(op, {.key = key_of(rank), .deadline = process_.clock() + kAmple});
    });
  }
}

// Trouble that ended over a peer timeout ago has left no stale session or dial behind.
void Caller::probe(Caller& source, bool is_slow) {
  const Host& there = source.process_.host();
  const Name name{"probe key" + std::to_string(catalogue_.versions.size()), 2};
  const std::uint64_t version = version_of(name.key, name.pages, true);
  const Duration prompt = 8 * process_.network().latency() + 20ms;
  const Duration longest = std::max(peer_timeout_, source.peer_timeout_);

  Entry offer{"put", prompt, reuse_source, Span::of(pages_of(version, name.pages)),
              manifest_of(version, name.pages)};
  offer.is_spared = true;
  source.process_.begin(std::move(offer), [&](OpId op) { source.engine_.put(op, {{name.key}, 1, prompt}); });

  const Duration pause = is_slow ? longest * 2 / 3 : 0s;
  Entry entry = receiver("get", name, prompt + 2 * pause + pause / 100, false);
  const protocol::Pulls::Request request{there.address(), {name.key}, entry.allowed, false};
  entry.is_spared = true;
  entry.pause = pause;
  entry.on_finish = [=, this, &there, check = entry.on_finish,
                     since = schedule_.now() - longest * 3 / 2 - prompt](const Outcome& outcome,
                                                                         Entry& ended) {
    check(outcome, ended);
    if (!process_.host().was_calm_with(there, since)) return;
    if (process_.host().options.token != there.options.token) {
      return require(outcome && outcome->code() == Code::kRefused, "promise 6: a stranger is refused");
    }
    require(!outcome, is_slow
                          ? "promise 4: a slow, live reader keeps its lease"
                          : "promises 3 and 5: sound peers reach each other at once, whatever others suffer");
    schedule_.saw(is_slow ? "a slow probe passed" : "a quick probe passed");
  };
  process_.begin(std::move(entry), [&](OpId op) { engine_.get(op, request); });
}

}  // namespace towline::sim
