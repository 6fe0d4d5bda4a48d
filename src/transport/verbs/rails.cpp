#include "transport/verbs/rails.h"

#include <algorithm>
#include <bitset>
#include <thread>

#include "base/safeguard.h"

namespace towline::verbs {
namespace {

using State = Rail::State;

constexpr std::uint64_t kWord = sizeof(std::uint64_t);
// A chain's tag is its pair's id, and then its word of the inbox: the rail's place, and its own in the
// window.
constexpr std::uint64_t kInboxWords = Fabric::kMostPairs * QueuePair::kChains;
// A rail that works is up sooner. One that does not takes seconds to fail, so the next is tried meanwhile.
constexpr Duration kTryInterval = std::chrono::milliseconds(50);
constexpr Duration kLeastPenalty = std::chrono::seconds(1);
constexpr Duration kMostPenalty = std::chrono::seconds(30);

std::uint64_t word_of(const Rail& rail, const Rail::Chain& chain) {
  return rail.place * QueuePair::kChains + static_cast<std::uint64_t>(&chain - rail.window.data());
}

}  // namespace

Rails::Rails(Path& path, wire::Ports ports, Endpoint& endpoint, std::uint64_t session, Ask ask)
    : path_(path),
      fabric_(*path.fabric()),
      ports_(std::move(ports)),
      session_(session),
      ask_(std::move(ask)) {
  if (ports_.ports.size() > wire::kMaxNics || ports_.board.bytes.size() / kBytesPerNic != ports_.ports.size())
    malformed("the peer's list of NICs is malformed");
  rails_ = rails_between(fabric_.ports().ports, ports_.ports);
  if (rails_.empty()) {
    fail(Code::kUnavailable, Reason::kNoTransport, "one end has only InfiniBand and the other only RoCE",
         hint("see device_name"));
  }
  for (Rail& rail : rails_) rail.endpoint = &endpoint;
}

template <class Which>
std::vector<Rail*> Rails::those(const Which& which) {
  std::vector<Rail*> found;
  for (Rail& rail : rails_) {
    if (which(rail)) found.push_back(&rail);
  }
  return found;
}

std::vector<Rail*> Rails::choose(const Distances& distances, Time now) {
  std::vector<Rail*> up =
      best_of(those([](const Rail& rail) { return rail.state == State::kUp; }), distances);
  if (!up.empty() && !is_crowded()) {
    const auto is_wanted = [&](const Rail& rail) { return rail.state == State::kUp || rail.retry_at <= now; };
    for (Rail* rail : best_of(those(is_wanted), distances)) open(*rail);
  } else if (up.empty() && now >= next_try_) {
    const auto is_untried = [&](const Rail& rail) {
      return rail.state == State::kClosed && (!rail.is_doubted || rail.retry_at <= now);
    };
    if (const std::vector<Rail*> best = best_of(those(is_untried), distances); !best.empty()) {
      open(*best.front());
      next_try_ = now + kTryInterval;
    }
  }
  return up;
}

bool Rails::has_hope(const Distances& distances) const {
  return std::ranges::any_of(rails_,
                             [&](const Rail& rail) { return !rail.is_doubted && distances.of(rail); });
}

void Rails::forgive() {
  for (Rail& rail : rails_) rail.is_doubted = false;
}

// `fill(reads, word)` returns the chain, for which that word of the inbox is free.
template <class Fill>
void Rails::post_chain(Rail& rail, Batch* batch, const Fill& fill) {
  Rail::Chain& chain = *std::ranges::find(rail.window, 0U, &Rail::Chain::reads);
  const std::uint64_t word = word_of(rail, chain);
  std::array<Read, QueuePair::kChainReads> room;
  const std::span<Read> reads = fill(std::span(room), Range{word * kWord, kWord});
  chain = {batch, reads.size()};
  for (const Read& read : reads) chain.bytes += read.length;
  ++rail.in_flight;
  fabric_.rails.unfinished_reads.at(rail.near) += reads.size();
  fabric_.rails.unfinished_bytes.at(rail.near) += chain.bytes;
  if (batch != nullptr) ++batch->in_flight;
  rail.failure = attempt([&] { rail.pair->post(reads, rail.id * kInboxWords + word); });
}

bool Rails::has_room(std::uint8_t nic) const {
  return fabric_.rails.unfinished_reads.at(nic) + QueuePair::kChainReads <= Nic::kMostReads;
}

// A rail may always have one chain, so that those of a silent peer hold up no other.
bool Rails::has_room(const Rail& rail) const {
  const bool is_full = fabric_.rails.unfinished_bytes.at(rail.near) >= Nic::kMostBytes;
  const std::size_t most = is_full && !TOWLINE_WITHOUT(bytes_of_a_nic) ? 1 : QueuePair::kChains;
  return rail.state == State::kUp && !rail.failure && rail.in_flight < most && has_room(rail.near);
}

void Rails::post(Batch& batch, const Gate& gate, Time now) {
  Chains& chains = batch.chains.value();
  if (chains.left() == 0) return;
  std::vector<Rail*> rails = choose(batch.distances, now);
  while (chains.left() > 0 && gate.is_in_time()) {
    std::erase_if(rails, [this](const Rail* rail) { return !has_room(*rail); });
    if (rails.empty()) return;
    Rail& rail = *rails[turn_++ % rails.size()];
    post_chain(rail, &batch,
               [&](std::span<Read> room, Range /*word*/) { return chains.next(room, rail.far, rail.near); });
  }
}

bool Rails::post_word(Batch& batch, std::uint32_t word) {
  if ((word + std::uint64_t{1}) * kWord > ports_.board.addresses.length)
    malformed("the peer's lease is out of bounds");
  const std::vector<Rail*> free = those([this](const Rail& rail) { return has_room(rail); });
  if (free.empty()) return false;
  Rail& rail = *std::ranges::min(free, {}, &Rail::in_flight);
  post_chain(rail, &batch, [&](std::span<Read> room, Range to) {
    room[0] = read_of_board(rail, word * kWord, to);
    return room.first(1);
  });
  return true;
}

Read Rails::read_of_board(const Rail& rail, std::uint64_t from, Range to) const {
  const wire::RemoteRegion& inbox = fabric_.inbox();
  std::memset(reinterpret_cast<char*>(inbox.addresses.offset + to.offset), 0, kWord);
  return {inbox.addresses.offset + to.offset, ports_.board.addresses.offset + from, to.length,
          key_for(inbox, rail.near), key_for(ports_.board, rail.far)};
}

bool Rails::poll(Time now) {
  std::bitset<wire::kMaxNics> polled;
  bool has_moved = false;
  for (Rail& rail : rails_) {
    if (rail.state == State::kClosed) continue;
    if (rail.in_flight > 0 && !polled[rail.near]) take_completions(rail.near);
    polled[rail.near] = polled[rail.near] || rail.in_flight > 0;
    const Outcome problem = attempt([&] { has_moved = advance(rail, now) || has_moved; });
    if (problem) lose(rail, *problem, now);
    has_moved = has_moved || problem;
  }
  return has_moved;
}

// They may be any peer's, and of a pair that is gone.
void Rails::take_completions(std::uint8_t nic) {
  for (Completion& completion : fabric_.nic(nic).poll()) {
    Rail* rail = fabric_.rails.by_place[completion.tag % kInboxWords / QueuePair::kChains];
    if (rail == nullptr || rail->id != completion.tag / kInboxWords || rail->failure ||
        rail->state == State::kFencing) {
      continue;
    }
    Rail::Chain& chain = rail->window.at(completion.tag % QueuePair::kChains);
    chain.has_finished = !completion.failure;
    if (completion.failure && chain.batch != nullptr) chain.batch->is_suspect = true;
    rail->failure = std::move(completion.failure);
    if (rail->endpoint != rails_.front().endpoint) rail->endpoint->wake();
  }
}

bool Rails::count_finished(Rail& rail) {
  const std::size_t before = rail.in_flight;
  for (Rail::Chain& chain : rail.window) {
    if (!chain.has_finished) continue;
    std::uint64_t word = 0;
    std::memcpy(&word,
                reinterpret_cast<char*>(fabric_.inbox().addresses.offset) + word_of(rail, chain) * kWord,
                kWord);
    if (chain.batch != nullptr) {
      chain.batch->word = word;
      fabric_.bytes_read.at(rail.near) += chain.bytes;
      if (chain.batch->chains) rail.penalty = {};
    } else if (word != ports_.incarnation) {
      fail(Code::kUnavailable, "the peer's RDMA address leads to another process");
    }
    release(rail, chain);
  }
  return rail.in_flight < before;
}

void Rails::release(Rail& rail, Rail::Chain& chain) {
  if (chain.batch != nullptr) --chain.batch->in_flight;
  fabric_.rails.unfinished_reads.at(rail.near) -= chain.reads;
  fabric_.rails.unfinished_bytes.at(rail.near) -= chain.bytes;
  --rail.in_flight;
  chain = {};
}

void Rails::open(Rail& rail) {
  if (rail.state != State::kClosed) return;
  rail.task = {fabric_.connecting(), session_, *rail.endpoint, [fabric = path_.fabric(), nic = rail.near] {
                 return fabric->create_pair(nic, Nic::Role::kReader);
               }};
  rail.id = ++fabric_.rails.last_id;
  rail.state = State::kCreating;
}

void Rails::on_joined(const wire::Joined& joined) {
  const auto found = std::ranges::find(rails_, joined.id, &Rail::id);
  if (found == rails_.end() || found->state != State::kAsking) return;
  is_source_crowded_ = joined.is_crowded;
  if (!joined.problem.empty())
    return lose(*found, make_error(Code::kUnavailable, "at the peer, ", printable(joined.problem)),
                Clock::now());
  found->task = {fabric_.connecting(), session_, *found->endpoint, [pair = found->pair, end = joined.end] {
                   pair->connect(end);
                   return pair;
                 }};
  found->state = State::kConnecting;
}

// Throws what makes the rail fail. A source that does not answer is the connection's concern.
bool Rails::advance(Rail& rail, Time now) {
  if (rail.state == State::kFencing) {
    if (rail.task.is_done()) on_fenced(rail);
    return rail.state == State::kClosed;
  }
  if (rail.state == State::kConnecting && rail.task.is_done() && !has_room(rail.near)) return false;
  const bool has_moved = count_finished(rail) || rail.task.is_done();
  if (rail.failure) throw Error(*rail.failure);
  if (!has_moved) {
    if (rail.in_flight > 0 || rail.task.is_running()) rail.silent_since = std::min(rail.silent_since, now);
    // One that has been reset or removed may never report anything.
    if (rail.silent_since == kNever || now - rail.silent_since <= fabric_.longest_silence()) return false;
    fail(Code::kUnavailable, "the NIC has reported nothing for ", format_duration(fabric_.longest_silence()));
  }
  rail.silent_since = kNever;
  if (rail.state == State::kCreating) {
    rail.pair = rail.task.take();
    ask_({rail.id, rail.near, rail.far, rail.pair->end()});
    rail.state = State::kAsking;
  } else if (rail.state == State::kConnecting) {
    rail.task.take();
    probe(rail);
  } else if (rail.state == State::kProbing) {
    rail.state = State::kUp;
    rail.is_doubted = false;
    path_.note_rail(rail.name, {});
  }
  return true;
}

void Rails::probe(Rail& rail) {
  std::vector<Rail*>& places = fabric_.rails.by_place;
  rail.place = static_cast<std::size_t>(std::ranges::find(places, nullptr) - places.begin());
  places.at(rail.place) = &rail;
  rail.state = State::kProbing;
  post_chain(rail, nullptr, [&](std::span<Read> room, Range to) {
    room[0] = read_of_board(rail, 0, {kInboxWords * kWord, Fabric::kProbeBytes});
    room[1] = read_of_board(rail, 0, to);
    return room.first(2);
  });
}

void Rails::lose(Rail& rail, const Error& why, Time now) {
  // Where no READ has been named, any may be the cause.
  const auto is_named = [](const Rail::Chain& chain) {
    return chain.batch != nullptr && chain.batch->is_suspect;
  };
  if (std::ranges::none_of(rail.window, is_named)) {
    for (const Rail::Chain& chain : rail.window) {
      if (chain.batch != nullptr) chain.batch->is_suspect = true;
    }
  }
  rail.is_doubted = rail.state != State::kUp;
  rail.penalty = std::clamp(2 * rail.penalty, kLeastPenalty, kMostPenalty);
  rail.retry_at = now + rail.penalty;
  next_try_ = now;
  close(rail);
  path_.note_rail(rail.name, why.what());
}

void Rails::abandon(const Batch& batch, bool at_once) {
  for (Rail& rail : rails_) {
    if (rail.state != State::kUp || std::ranges::count(rail.window, &batch, &Rail::Chain::batch) == 0)
      continue;
    if (at_once) rail.pair->halt();
    close(rail);
    ++fabric_.pairs_fenced;
  }
}

void Rails::close_all() {
  for (Rail& rail : rails_) close(rail);
}

// The chains of a pair stay in flight until it has been destroyed, however long that takes.
void Rails::close(Rail& rail) {
  if (rail.state == State::kClosed || rail.state == State::kFencing) return;
  if (rail.state > State::kCreating) ask_({0, rail.near, rail.far});
  if (rail.state < State::kProbing) {
    dispose(rail.task);
    dispose(rail.pair);
    rail.state = State::kClosed;
  } else {
    rail.task = {fabric_.fencing(), session_, *rail.endpoint, [pair = rail.pair] {
                   while (!pair->fence()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
                   return nullptr;
                 }};
    rail.state = State::kFencing;
    if (TOWLINE_WITHOUT(waiting_for_queue_pair)) on_fenced(rail);
  }
  rail.silent_since = kNever;
}

void Rails::on_fenced(Rail& rail) {
  // What the pair has left in the completion queue makes way for the READs that take the place of its own.
  fabric_.rails.by_place[rail.place] = nullptr;
  take_completions(rail.near);
  for (Rail::Chain& chain : rail.window) {
    if (chain.batch != nullptr) chain.batch->is_cut = true;
    if (chain.reads > 0) release(rail, chain);
  }
  rail.task = {};
  rail.pair.reset();
  rail.failure.reset();
  rail.state = State::kClosed;
}

}  // namespace towline::verbs
