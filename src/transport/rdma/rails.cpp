// How a lane finds and keeps its rails.
#include "transport/rdma/rails.h"

#include <algorithm>
#include <cstring>

#include "base/backoff.h"
#include "transport/rdma/connecting.h"

namespace towline::rdma {
namespace {

using State = Rail::State;

constexpr std::uint64_t kWord = sizeof(std::uint64_t);
// The largest packet. A switch with a smaller MTU than the ports would let a single word through.
constexpr std::uint32_t kProbeBytes = 4096;
// A rail that works answers sooner. One that does not takes seconds to fail, so the next is tried meanwhile.
constexpr Duration kJoinInterval = std::chrono::milliseconds(20);
// Longer than a NIC retries. One that has been reset or removed may never report anything.
constexpr Duration kLongestSilence = std::chrono::seconds(6);

wire::Ports checked(wire::Ports ports) {
  if (ports.ports.size() > wire::kMaxNics || ports.board.keys.size() != ports.ports.size()) {
    fail(Code::kRefused, "the peer's list of NICs is malformed");
  }
  return ports;
}

}  // namespace

Rails::Rails(Path& path, wire::Ports ports, Ask ask)
    : path_(path),
      fabric_(path.fabric()),
      ports_(checked(std::move(ports))),
      ask_(std::move(ask)),
      words_(fabric_.buffer(kHost, std::uint64_t{2} * kProbeBytes, false)),
      rails_(rails_between(fabric_.ports().ports, ports_.ports)) {
  static_assert((wire::kMaxNics * wire::kMaxNics + 1) * kWord <= kProbeBytes);
  if (rails_.empty()) {
    fail(Code::kUnavailable, "one end has only InfiniBand and the other only RoCE; see device_name");
  }
}

Rails::~Rails() {
  for (Rail& rail : rails_) part(rail);
}

void Rails::check(const wire::Reach& reach) const {
  const auto has_all_keys = [&](const wire::Window& window) {
    return window.keys.size() == ports_.ports.size();
  };
  if (reach.windows.empty() || reach.distances.size() != ports_.ports.size() ||
      !std::ranges::all_of(reach.windows, has_all_keys)) {
    fail(Code::kRefused, "the peer's keys are malformed");
  }
}

bool Rails::prepare(Distances distances, const std::function<bool()>& goes_on) {
  Time next_join = Time::min();
  for (Backoff backoff;; backoff.pause()) {
    for (Rail& rail : rails_) poll_joining(rail);
    const Path::Losses losses = path_.losses();
    if (choose(distances, losses)) return true;

    const std::vector<Rail*> hopeful = those(
        [&](const Rail& rail) { return distances.of(rail) && (rail.is_forgiven || !losses.has(rail)); });
    if (hopeful.empty() || !goes_on()) return false;
    const auto order = [&](const Rail* rail) {
      return std::tuple(rail->state != State::kApart, losses.has(*rail), distances.of(*rail));
    };
    Rail& next = **std::ranges::min_element(hopeful, {}, order);
    const bool is_idle =
        std::ranges::all_of(hopeful, [](const Rail* rail) { return rail->state == State::kApart; });
    if (next.state != State::kApart || (!is_idle && Clock::now() < next_join)) continue;
    join(next);
    next_join = Clock::now() + kJoinInterval;
  }
}

// A rail that another lane has lost is the last resort.
bool Rails::choose(Distances distances, const Path::Losses& losses) {
  missed_ =
      best_of(those([&](const Rail& rail) { return !losses.has(rail) || losses.is_due(rail); }), distances);
  active_ = best_of(those([&](const Rail& rail) { return rail.state == State::kUp && !losses.has(rail); }),
                    distances);
  if (active_.empty())
    active_ = best_of(those([](const Rail& rail) { return rail.state == State::kUp; }), distances);
  return !active_.empty();
}

void Rails::mend() {
  const Path::Losses losses = path_.losses();
  for (Rail* rail : std::exchange(missed_, {})) {
    const bool is_in_doubt = rail->state == State::kUp && losses.has(*rail);
    if ((rail->state != State::kApart && !is_in_doubt) || !path_.take_turn(*rail)) continue;
    part(*rail);
    join(*rail);
  }
}

void Rails::forgive() {
  for (Rail& rail : rails_) rail.is_forgiven = true;
}

std::vector<Rail*> Rails::those(const std::function<bool(const Rail&)>& which) {
  std::vector<Rail*> found;
  for (Rail& rail : rails_) {
    if (which(rail)) found.push_back(&rail);
  }
  return found;
}

// Trouble with the lane itself is not the rail's, and is thrown.
void Rails::join(Rail& rail) {
  Outcome problem = attempt([&] { rail.pair = fabric_.nics()[rail.near]->create_pair(Nic::Role::kReader); });
  if (problem) return lose(rail, *problem);
  const wire::Joined answer = ask_({rail.near, rail.far, rail.pair->end()});
  problem = attempt([&] {
    if (!answer.problem.empty()) fail(Code::kUnavailable, "at the peer, ", printable(answer.problem));
    rail.connected = start_connecting(rail.pair, answer.end);
    rail.state = State::kConnecting;
  });
  if (problem) return lose(rail, *problem);
  // Usually this is enough, and the probe is then under way while the lane sleeps.
  if (is_ready(rail.connected, kJoinInterval)) poll_joining(rail);
}

void Rails::poll_joining(Rail& rail) {
  if (rail.state != State::kConnecting && rail.state != State::kProbing) return;
  const Outcome problem = attempt([&] {
    if (rail.state == State::kConnecting)
      return is_ready(rail.connected) ? post_probe(rail) : check_silence(rail);
    if (rail.pair->poll() == 0) return check_silence(rail);
    if (word_in(slot_of(rail)) != ports_.incarnation) {
      fail(Code::kUnavailable, "the peer's RDMA address leads to another process");
    }
    rail.state = State::kUp;
    rail.silent_since = kNever;
    path_.on_probed(rail);
  });
  if (problem) lose(rail, *problem);
}

void Rails::post_probe(Rail& rail) {
  if (const Outcome problem = rail.connected.get()) throw Error(*problem);
  const Key& key = words_.enrolment.keys[rail.near];
  if (!key.owner) fail(Code::kUnavailable, words_.enrolment.problem);
  std::memset(words_.memory.get() + slot_of(rail), 0, kWord);
  const auto read = [&](Range to) {
    return Read{words_.addresses(to).offset, ports_.board.addresses.offset,
                static_cast<std::uint32_t>(to.length), key.local, ports_.board.keys[rail.far]};
  };
  rail.state = State::kProbing;
  rail.silent_since = kNever;
  rail.pair->post(std::array{read({kProbeBytes, kProbeBytes}), read({slot_of(rail), kWord})});
}

// Follows a poll that found nothing. It fails only after one more, as this thread may be what has stalled.
void Rails::check_silence(Rail& rail) {
  if (rail.silent_since == Time::min())
    fail(Code::kUnavailable, "the NIC has reported nothing for ", format_duration(kLongestSilence));
  const Time now = Clock::now();
  rail.silent_since = std::min(rail.silent_since, now);
  if (now - rail.silent_since > kLongestSilence) rail.silent_since = Time::min();
}

std::uint64_t Rails::slot_of(const Rail& rail) const {
  return (1 + static_cast<std::uint64_t>(&rail - rails_.data())) * kWord;
}

std::uint64_t Rails::word_in(std::uint64_t slot) const {
  std::uint64_t word = 0;
  std::memcpy(&word, words_.memory.get() + slot, sizeof word);
  return word;
}

void Rails::lose(Rail& rail, const Error& why) {
  rail.is_forgiven = rail.state == State::kUp;
  part(rail);
  path_.on_lost(rail, why.what());
}

// A thread that stays here keeps its pass, so the operation ends in kUnfenced. A pair that is still
// connecting has posted nothing, and goes with its thread.
void Rails::part(Rail& rail) {
  while (rail.state >= State::kProbing && !rail.pair->fence())
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  rail.pair.reset();
  rail.chains.clear();
  rail.state = State::kApart;
  rail.silent_since = kNever;
  rail.has_carried = false;
}

}  // namespace towline::rdma
