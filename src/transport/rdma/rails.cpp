// How a lane finds and keeps its rails.
#include "transport/rdma/rails.h"

#include <algorithm>
#include <cstring>

#include "base/backoff.h"

namespace towline::rdma {
namespace {

using State = Rail::State;

constexpr std::uint64_t kWord = sizeof(std::uint64_t);
// If the likely rails have not answered by then, all are tried at once: each failure takes seconds.
constexpr Duration kTryAllAfter = std::chrono::milliseconds(100);
constexpr Duration kLeastPenalty = std::chrono::seconds(1);
constexpr Duration kMostPenalty = std::chrono::seconds(30);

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
      words_(fabric_.buffer(kHost, 4096, false)),
      rails_(rails_between(fabric_.ports().ports, ports_.ports)) {
  static_assert((wire::kMaxNics * wire::kMaxNics + 1) * kWord <= 4096);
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

bool Rails::prepare(Distances distances, const std::function<void()>& on_wait) {
  const Time started = Clock::now();
  const auto is_worth_trying = [&](const Rail& rail) {
    return distances.of(rail) &&
           (rail.state != State::kApart || rail.is_forgiven || rail.retry_at <= started);
  };
  const auto find_active = [&] {
    for (Rail& rail : rails_) poll_probe(rail);
    active_ = best_of(those([](const Rail& rail) { return rail.state == State::kUp; }), distances);
    return !active_.empty();
  };
  for (Backoff backoff;; backoff.pause()) {
    missed_ = best_of(those(is_worth_trying), distances);
    for (Rail* rail : missed_) {
      if (rail->is_trusted()) join(*rail);
    }
    if (find_active()) return true;
    const bool tries_all = Clock::now() - started > kTryAllAfter;
    for (Rail* rail : tries_all ? those(is_worth_trying) : std::vector<Rail*>()) {
      if (rail->state != State::kApart || !rail->is_trusted()) continue;
      if (on_wait) on_wait();
      join(*rail);
      if (find_active()) return true;
    }
    const auto is_hopeful = [&](const Rail& rail) {
      return is_worth_trying(rail) && (rail.state == State::kUp || rail.is_trusted());
    };
    if (those(is_hopeful).empty()) return false;
    if (on_wait) on_wait();
  }
}

void Rails::mend() {
  for (Rail* rail : std::exchange(missed_, {})) {
    if (rail->retry_at <= Clock::now()) join(*rail);
  }
}

void Rails::forgive(bool all) {
  for (Rail& rail : rails_) rail.is_forgiven = std::exchange(rail.had_carried, false) || all;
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
  if (rail.state != State::kApart) return;
  Outcome problem = attempt([&] { rail.pair = fabric_.nics()[rail.near]->create_pair(Nic::Role::kReader); });
  if (problem) return lose(rail, *problem);
  const wire::Joined answer = ask_({rail.near, rail.far, rail.pair->end()});
  problem = attempt([&] {
    if (!answer.problem.empty()) fail(Code::kUnavailable, "at the peer, ", printable(answer.problem));
    if (!words_.enrolment.keys[rail.near].owner) fail(Code::kUnavailable, "the NIC takes no more memory");
    rail.pair->connect(answer.end);
    const Range slot = words_.addresses({slot_of(rail), kWord});
    std::memset(reinterpret_cast<void*>(slot.offset), 0, kWord);
    const Read probe{slot.offset, ports_.board.addresses.offset, kWord,
                     words_.enrolment.keys[rail.near].local, ports_.board.keys[rail.far]};
    rail.pair->post({&probe, 1});
    rail.state = State::kProbing;
  });
  if (problem) lose(rail, *problem);
}

void Rails::poll_probe(Rail& rail) {
  if (rail.state != State::kProbing) return;
  const Outcome problem = attempt([&] {
    if (rail.pair->poll() == 0) return;
    if (word_in(slot_of(rail)) != ports_.incarnation) {
      fail(Code::kUnavailable, "the peer's RDMA address leads to another process");
    }
    rail.state = State::kUp;
    path_.works(rail.name);
  });
  if (problem) lose(rail, *problem);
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
  part(rail);
  rail.is_forgiven = false;
  rail.had_carried = std::exchange(rail.has_carried, false);
  rail.penalty = std::clamp(2 * rail.penalty, kLeastPenalty, kMostPenalty);
  rail.retry_at = Clock::now() + rail.penalty;
  path_.fails(rail.name, why.what());
}

// A thread that stays here keeps its pass, so the operation ends in kUnfenced.
void Rails::part(Rail& rail) {
  while (rail.pair && !rail.pair->fence()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  rail.pair.reset();
  rail.chains.clear();
  rail.state = State::kApart;
}

}  // namespace towline::rdma
