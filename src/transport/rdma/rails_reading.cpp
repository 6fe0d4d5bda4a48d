// How a lane reads over its rails, and how it stops.
#include <algorithm>

#include "base/backoff.h"
#include "transport/rdma/rails.h"

namespace towline::rdma {
namespace {

// A peer's NIC answers even while its process hangs, so a window drains in microseconds. One that takes this
// long has lost its link.
constexpr Duration kDrainTimeout = std::chrono::milliseconds(200);

bool is_busy(const Rail* rail) { return !rail->chains.empty(); }

}  // namespace

Rails::Result Rails::read(Side from, Side to, std::uint64_t length, Gate& gate) {
  const Distances distances{to.reach.distances, from.reach.distances};
  std::erase_if(active_,
                [&](const Rail* rail) { return rail->state != Rail::State::kUp || !distances.of(*rail); });
  Chains chains(from, to, length);
  try {
    return run(chains, gate);
  } catch (...) {
    abandon(gate);
    throw;
  }
}

Rails::Result Rails::read_word(std::uint32_t word, std::uint64_t& value, Gate& gate) {
  constexpr Range kSlot{0, sizeof value};
  const Layout there =
      Layout::of_pieces({{ports_.board.addresses.offset + word * kSlot.length, kSlot.length}});
  const Layout here = Layout::of_pieces({words_.addresses(kSlot)});
  const Result result =
      read({there, 0, {{ports_.board}}}, {here, 0, words_.reach(kSlot, &Key::local)}, kSlot.length, gate);
  value = word_in(kSlot.offset);
  return result;
}

Rails::Result Rails::run(Chains& chains, Gate& gate) {
  if (!active_.empty())
    std::ranges::rotate(active_, active_.begin() + static_cast<std::ptrdiff_t>(turn_++ % active_.size()));
  for (Backoff backoff; !chains.empty() || std::ranges::any_of(active_, is_busy);) {
    if (!Gate::Pass{gate}) {
      abandon(gate);
      return Result::kStopped;
    }
    if (active_.empty()) return Result::kNoRail;
    bool has_moved = false;
    for (Rail* rail : active_) has_moved = advance(*rail, &chains) || has_moved;
    std::erase_if(active_, [](const Rail* rail) { return rail->state != Rail::State::kUp; });
    has_moved ? backoff.reset() : backoff.pause();
  }
  return Result::kDone;
}

bool Rails::advance(Rail& rail, Chains* chains) {
  std::optional<Chains::Chain> chain;
  if (chains != nullptr && !chains->empty() && rail.chains.size() < QueuePair::kChains) {
    chain = chains->next(rail.far, rail.near);
    rail.chains.push_back(chain->part);
  }
  std::size_t finished = 0;
  const Outcome problem = attempt([&] {
    if (chain) rail.pair->post(chain->reads);
    if (!rail.chains.empty()) finished = rail.pair->poll();
    if (!chain && finished == 0 && !rail.chains.empty()) check_silence(rail);
  });
  if (problem) {
    for (const Range part : rail.chains) {
      if (chains != nullptr) chains->repeat(part);
    }
    lose(rail, *problem);
    return true;
  }
  for (std::size_t count = 0; count < finished; ++count) {
    fabric_.bytes_read.at(rail.near) += rail.chains.front().length;
    rail.chains.pop_front();
    rail.silent_since = kNever;
    if (!std::exchange(rail.has_carried, true)) path_.on_carried(rail);
  }
  return chain || finished > 0;
}

// A pair that is destroyed here has not failed, and is joined again when it is next needed.
void Rails::abandon(const Gate& gate) {
  for (const Rail* rail : active_) fabric_.reads_abandoned += rail->chains.size();
  const Time deadline = Clock::now() + kDrainTimeout;
  // The writer of a permit that has run out is about to report its failure, so there is no time to drain.
  for (Backoff backoff; std::ranges::any_of(active_, is_busy) && Clock::now() < deadline && gate.is_in_time();
       backoff.pause()) {
    for (Rail* rail : active_) advance(*rail, nullptr);
  }
  // All are halted first, as destroying one takes milliseconds.
  for (const Rail* rail : active_) {
    if (is_busy(rail)) rail->pair->halt();
  }
  for (Rail* rail : active_) {
    if (!is_busy(rail)) continue;
    part(*rail);
    ++fabric_.pairs_fenced;
  }
}

}  // namespace towline::rdma
