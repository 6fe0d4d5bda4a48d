#include "probes.h"

namespace towline::sim {
namespace {

constexpr std::uint64_t kProbePages = 3;
constexpr Duration kAmple = 30s;

struct Spared {
  Item item;
  Buffer* buffer;
};

Spared spared_item(Catalogue& catalogue, const std::string& name, std::uint64_t pages) {
  const std::uint64_t version = catalogue.version_of(name, pages);
  Buffer& buffer = catalogue.buffer(version, pages);
  return {{{buffer.tensor()}, std::to_string(version) + kSparedMark}, &buffer};
}

Expectation spared(Expectation expectation, std::function<void(const Outcome&)> then) {
  expectation.is_spared = true;
  expectation.on_status = [check = expectation.on_status, then = std::move(then)](const Status& status) {
    if (check) check(status);
    then(status.error);
  };
  return expectation;
}

// A dial, a grant and a round trip for each page.
Duration prompt_of(const Process& process) { return 12 * process.network().latency() + 40ms; }

Duration longest_timeout(Process& one, Process& other) {
  return std::max(one.state().peer_timeout, other.state().peer_timeout);
}

// Gives a test of whether the two have been sound since well before now. Trouble that ended over a peer
// timeout ago has left no stale session or dial behind.
std::function<bool()> calm_from_now(Process& one, Process& other) {
  const Time since = one.schedule().now() - longest_timeout(one, other) * 3 / 2 - prompt_of(one);
  return [&one, &other, since] { return one.host().was_calm_with(other.host(), since); };
}

bool are_strangers(const Process& one, const Process& other) {
  return one.host().options.token != other.host().options.token;
}

// Polls until it has the item, or the push has failed.
void take_again(Caller& reader, const Caller::Name& name, Time until,
                const std::shared_ptr<std::optional<bool>>& was_pushed,
                const std::function<bool()>& is_calm) {
  Process& process = reader.process();
  Schedule& schedule = process.schedule();
  const Duration timeout = 1ms + schedule.any_scale(20ms);
  const bool is_last = was_pushed->has_value() || schedule.now() > until;
  const auto then = [=, &reader, &process, &schedule, must_find = *was_pushed == true](const Outcome& error) {
    if (!error && name.pages * kPage > process.host().options.pool)
      schedule.saw("a poll passed with an item too large for the pool");
    require(!error || !must_find || !is_calm(), "promise 2: a reader that polls gets what was pushed");
    if (error && !is_last)
      process.later(schedule.up_to(20ms),
                    [=, &reader] { take_again(reader, name, until, was_pushed, is_calm); });
  };
  TakeOptions options{timeout};
  Expectation expectation = spared(reader.receiver("take", name, timeout, &options.out), then);
  reader.ledger().start(std::move(expectation), calls::take(name.key, options));
}

}  // namespace

void probe(Caller& reader, Caller& source, bool is_slow) {
  Process& here = reader.process();
  Process& there = source.process();
  const Caller::Name name{"probe key" + std::to_string(reader.catalogue().versions.size()), kProbePages};
  const Duration prompt = prompt_of(here);
  const auto [item, buffer] = spared_item(source.catalogue(), name.key, name.pages);
  source.ledger().start({"put", prompt, {}, buffer, true},
                        calls::put(name.key, item, {.ttl = prompt, .copy = false}));

  const Duration longest = longest_timeout(here, there);
  const auto then = [=, &here, &there, is_calm = calm_from_now(here, there),
                     start = here.schedule().now()](const Outcome& error) {
    if (!is_calm()) return;
    if (are_strangers(here, there))
      return require(error && error->code() == Code::kRefused, "promise 6: a stranger is refused");
    require(!error, is_slow
                        ? "promise 4: a slow, live reader keeps its lease"
                        : "promises 3 and 5: sound peers reach each other at once, whatever others suffer");
    here.schedule().saw(here.schedule().now() - start > longest ? "a slow probe passed"
                                                                : "a quick probe passed");
  };
  const Duration pause = is_slow ? longest * 4 / 9 : 0s;
  const Duration timeout = prompt + kProbePages * pause + pause / 100;
  GetOptions options{timeout};
  Expectation expectation = spared(reader.receiver("get", name, timeout, &options.out), then);
  here.pauses[reader.ledger().start(std::move(expectation),
                                    calls::get(there.host().address(), name.key, options))] = pause;
}

// A host that has ranks would pass the push on to one that does not poll.
void poll(Caller& reader, Caller& source) {
  Process& here = reader.process();
  Process& there = source.process();
  if (!here.host().options.ranks.empty() || are_strangers(here, there)) return;
  const Caller::Name name{"poll key" + std::to_string(reader.catalogue().versions.size()), kMostPages};
  const Duration timeout = 2 * prompt_of(here) + 200ms;
  const auto is_calm = calm_from_now(here, there);
  const auto was_pushed = std::make_shared<std::optional<bool>>();
  take_again(reader, name, here.schedule().now() + timeout, was_pushed, is_calm);

  const auto then = [=](const Outcome& error) {
    require(!error || !is_calm(), "promise 3: a reader that polls fails no sender");
    *was_pushed = !error;
  };
  const auto [item, buffer] = spared_item(source.catalogue(), "pushed " + name.key, name.pages);
  source.ledger().start(
      spared({"push", timeout, {}, buffer}, then),
      calls::push({here.host().address()}, name.key, item, {.copy = false, .timeout = timeout}));
}

void join_a_crowd(Caller& caller) {
  Process& process = caller.process();
  const auto succeeds = [&process](const Outcome& error) {
    require(!error, "promise 3: pushes that compete for room do not deadlock");
    process.schedule().saw("a crowd's call passed");
  };
  const auto key_of = [](const Host& host) { return "crowd key of " + host.address(); };
  const std::string own = key_of(process.host());
  std::vector<std::string> addresses;
  for (const Host& rank : process.network().hosts()) addresses.push_back(rank.address());
  const auto [item, buffer] = spared_item(caller.catalogue(), "pushed " + own, kProbePages);
  caller.ledger().start(spared({"push", kAmple, {}, buffer}, succeeds),
                        calls::push(addresses, own, item, {.copy = false, .timeout = kAmple}));
  for (const Host& rank : process.network().hosts()) {
    caller.ledger().start(
        spared(caller.receiver("take", {key_of(rank), kProbePages}, kAmple, nullptr), succeeds),
        calls::take(key_of(rank), {kAmple}));
  }
}

}  // namespace towline::sim
