#include "protocol/streams.h"

#include "base/safeguard.h"
#include "memory/checksum.h"
#include "memory/copy.h"
#include "protocol/errors.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"
#include "protocol/sessions.h"

namespace towline::protocol::streams {
namespace {

// About what its record takes, so that the window also bounds chunks of no bytes.
constexpr std::uint64_t kLeastCost = 128;
// So many chunks are let go, or so many bytes sent, in one step of a turn.
constexpr std::uint64_t kChunksInAStep = 64;
constexpr std::uint64_t kBytesInAStep = 4 * kKiB;

struct Chunk {
  std::shared_ptr<const Manifest> manifest;
  std::uint64_t cost;
  /// It has one of these two.
  std::string payload{};
  Item* item = nullptr;
  /// The write whose caller's memory the item is.
  OpId lender = 0;
};

struct Log final : Operation::Details {
  std::uint64_t window = 0;
  std::deque<Chunk> chunks;
  /// The number of the first, and the cost of all.
  std::uint64_t first = 0;
  std::uint64_t unread = 0;
  /// Those that have no place yet. Only the first goes on.
  List<Operation> writes;
  bool is_closed = false;
  /// The writes that have failed, and whose caller may not know of that.
  std::map<OpId, Error> gaps;
  /// Why a reader has gone. That fails the stream once it has so many chunks.
  Outcome loss;
  std::uint64_t loss_from = 0;

  std::uint64_t written() const { return first + chunks.size(); }
  bool is_complete() const { return is_closed && writes.empty(); }
};

Log& log_of(const Operation& stream) { return static_cast<Log&>(*stream.details); }

Operation* live(const State& state, OpId id) { return state.ops.find_live(id, Role::kStream); }

void advance_later(State& state, const Operation& stream) {
  state.later([&state, id = stream.id] {
    if (Operation* later = live(state, id)) advance(state, *later);
  });
}

Error for_readers(const Error& why) {
  if (why.reason() == Reason::kNodeClosed)
    return make_error(Code::kPeerLost, Reason::kPeerClosed,
                      "the writer closed its node before the stream was read to its end");
  if (why.code() == Code::kExpired) return why;
  if (why.reason() == Reason::kAborted) return make_error(Code::kCancelled, why);
  return make_error(Code::kCancelled, Reason::kAborted, "the stream was aborted: ", why.what());
}

// Its status waits for its writes, and so frees the memory of all.
void end(State& state, Operation& stream, const Outcome& outcome) {
  Log& log = log_of(stream);
  offers::unlist(state, stream, outcome);
  state.wind_down(stream, outcome);
  while (outcome && !stream.offer.leases.empty())
    offers::deny(state, *stream.offer.leases.front(), for_readers(*outcome));
  std::vector<Id> ids;
  for (const Operation& write : log.writes) ids.push_back(write.id);
  for (const Chunk& chunk : log.chunks) {
    if (chunk.item != nullptr) ids.insert(ids.end(), {chunk.lender, chunk.item->id});
  }
  state.sweep(std::move(ids), [&state, outcome](Id id) {
    if (Operation* write = state.ops.find(id))
      outcome ? fail_write(state, *write, *outcome) : offers::withdraw(state, *write, outcome);
    if (Item* item = state.items.find(id)) state.items.let_go(*item);
  });
}

void note_loss(Log& log, const Error& why, std::uint64_t from) {
  if (log.loss && log.loss_from <= from) return;
  log.loss = why;
  log.loss_from = from;
}

Error missing_chunk(const Error& why) {
  return make_error(Code::kCancelled, Reason::kAborted,
                    "the stream was aborted, as a write failed: ", why.what());
}

void add(Log& log, Chunk chunk) {
  if (!log.chunks.empty() && *log.chunks.back().manifest == *chunk.manifest)
    chunk.manifest = log.chunks.back().manifest;
  log.chunks.push_back(std::move(chunk));
  log.unread += log.chunks.back().cost;
}

void add_item(State& state, Log& log, Item& item, OpId lender) {
  add(log, {item.manifest, cost_of(*item.manifest), {}, &item, lender});
  state.items.hold(item);
}

// A reader that has yet to come needs all chunks.
void trim(State& state, const Operation& stream) {
  Log& log = log_of(stream);
  if (stream.offer.lease_count < stream.offer.readers && !TOWLINE_WITHOUT(keeping_chunks_for_late_readers))
    return;
  std::uint64_t read = stream.offer.leases.empty() ? log.first : log.written();
  for (const Lease& reader : stream.offer.leases) read = std::min(read, reader.place.read);
  for (std::uint64_t count = 1; log.first < read; ++count) {
    if (count % kChunksInAStep == 0 && !state.spend()) return advance_later(state, stream);
    ++log.first;
    const Chunk chunk = std::move(log.chunks.front());
    log.chunks.pop_front();
    log.unread -= chunk.cost;
    if (Operation* lender = state.ops.find(chunk.lender)) offers::withdraw(state, *lender, std::nullopt);
    if (chunk.item != nullptr) state.items.let_go(*chunk.item);
  }
}

void admit(State& state, Log& log, Operation& write) {
  Item& source = write.source != nullptr ? *write.source : *write.item;
  if (!state.is_small(source.layout) && write.source != nullptr) return pulls::stage(state, write);
  if (state.is_small(source.layout)) {
    add(log, {source.manifest, cost_of(*source.manifest), packed(source.layout)});
    state.finish(write, std::nullopt);
  } else {
    add_item(state, log, source, write.id);
    offers::open(state, write, Role::kAppend);
    state.timers.clear(write);
    state.emit(Action::Kind::kStaged, write.id);
  }
  write.in_line.unlink();
}

void admit_writes(State& state, const Operation& stream) {
  Log& log = log_of(stream);
  for (bool has_budget = true; Operation* write = log.writes.front(); has_budget = state.spend()) {
    const bool is_full = log.unread >= log.window && !TOWLINE_WITHOUT(window_of_a_stream);
    if (is_full || write->stage != Stage::kAsking || write->awaits_streams) return;
    if (!has_budget) return advance_later(state, stream);
    if (const Outcome problem = attempt([&] { admit(state, log, *write); })) state.finish(*write, problem);
  }
}

// Returns the weight of the batch that it has sent, if any.
std::uint64_t feed(State& state, const Log& log, Lease& reader) {
  Lease::Place& place = reader.place;
  const SessionId session = reader.name.session;
  if (place.read < log.written() && reader.timer.when() == kNever)
    state.timers.set(reader, state.now + state.max_lease);
  const bool has_news = place.sent < log.written() || log.is_complete() || !place.is_welcomed;
  if (!place.wants_more || !has_news || state.open_session(session) == nullptr) return 0;
  wire::Chunks batch{.request = reader.name.request, .window = log.window};
  const std::uint64_t most = state.outbox->has_room(session) ? kBatchWeight : 1;
  const Manifest* previous = nullptr;
  std::uint64_t weight = 0;
  for (; place.sent < log.written() && weight < most; ++place.sent) {
    const Chunk& chunk = log.chunks[place.sent - log.first];
    const bool is_inline = chunk.item == nullptr;
    const bool is_summed = is_inline && (state.verifies || reader.abilities.verify);
    batch.chunks.push_back(
        {std::exchange(previous, chunk.manifest.get()) == chunk.manifest.get() ? nullptr : chunk.manifest,
         is_inline,
         {chunk.payload},
         is_summed ? Checksum::of(Layout::of_bytes(chunk.payload)) : 0});
    weight += weight_of(*chunk.manifest, chunk.payload.size());
    sessions::count_sent(state, session, chunk.payload.size());
  }
  place.wants_more = false;
  place.is_welcomed = true;
  place.has_the_end = batch.is_last = log.is_complete() && place.sent == log.written();
  state.send(session, std::move(batch));
  return weight;
}

void feed_all(State& state, const Operation& stream) {
  bool has_budget = true;
  for (Lease& reader : stream.offer.leases) {
    if (!has_budget) return advance_later(state, stream);
    if (const std::uint64_t weight = feed(state, log_of(stream), reader))
      has_budget = state.spend(1 + weight / kBytesInAStep);
  }
}

// For the writer's next step.
void go_on(State& state, Operation& stream) {
  const std::map<OpId, Error>& gaps = log_of(stream).gaps;
  gaps.empty() ? advance(state, stream) : abort(state, stream, missing_chunk(gaps.begin()->second));
}

Lease* reader_at(const State& state, const Session& session, wire::RequestId request) {
  const auto found = session.leases.find(request);
  Lease* reader = found == session.leases.end() ? nullptr : state.leases.all.find(found->second);
  return reader != nullptr && reader->stage == Lease::Stage::kFollowing ? reader : nullptr;
}

Error why_it_left(State& state, const Lease& reader, const Outcome& why) {
  const Session& session = *state.peers.session(reader.name.session);
  const Error cause =
      why ? *why
          : session.ending.value_or(make_error(Code::kCancelled, Reason::kByPeer, "it closed its end"));
  return make_error(cause.code() == Code::kExpired || !session.ending ? cause.code() : Code::kPeerLost,
                    AtPeer{reader.place.name}, "the reader at ", reader.place.name, " has gone after ",
                    reader.place.read, " chunk(s): ", cause);
}

}  // namespace

std::unique_ptr<Operation::Details> details(std::uint64_t window) {
  auto log = std::make_unique<Log>();
  log->window = window;
  return log;
}

std::uint64_t cost_of(const Manifest& manifest) {
  const bool is_bare =
      manifest.metadata.empty() && manifest.tensors.size() == 1 && manifest.tensors[0].name.empty();
  return std::max(manifest.payload_bytes() + (is_bare ? 0 : manifest.described_bytes()), kLeastCost);
}

std::uint64_t weight_of(const Manifest& manifest, std::uint64_t inline_bytes) {
  return inline_bytes + manifest.described_bytes() +
         kLeastCost * std::max<std::size_t>(manifest.tensors.size(), 1);
}

void open(State& state, Operation& stream) {
  state.leases.aborts.erase(stream.tag.key);
  offers::put(state, stream);
}

bool needs_its_key(const Operation& stream) {
  return !log_of(stream).is_closed || stream.offer.lease_count < stream.offer.readers;
}

bool try_append(State& state, OpId id, const std::shared_ptr<const Manifest>& manifest,
                std::string& payload) {
  Operation* stream = live(state, id);
  if (stream == nullptr || state.is_closing || payload.size() > state.small_bytes) return false;
  Log& log = log_of(*stream);
  if (log.is_closed || !log.gaps.empty() || log.unread >= log.window || stream->offer.readers == 0)
    return false;
  if (!log.writes.empty() && !TOWLINE_WITHOUT(order_of_writes)) return false;
  add(log, {manifest, cost_of(*manifest), std::move(payload)});
  feed_all(state, *stream);
  return true;
}

void append(State& state, Operation& write) {
  Operation* stream = live(state, std::exchange(write.parent, 0));
  if (stream == nullptr || log_of(*stream).is_closed) {
    return state.finish(
        write, make_error(Code::kInvalidArgument, Reason::kStreamEnded, "the stream has been ended"));
  }
  Log& log = log_of(*stream);
  stream->adopt(write);
  state.ops.set_role(write, Role::kAppend);
  write.stage = Stage::kAsking;
  state.timers.set(write, write.deadline());
  log.writes.push_back(write.in_line);
  go_on(state, *stream);
}

void close(State& state, OpId id) {
  Operation* stream = live(state, id);
  if (stream == nullptr) return;
  log_of(*stream).is_closed = true;
  go_on(state, *stream);
}

void acknowledge(State& state, OpId id, OpId write) {
  const Operation* stream = live(state, id);
  if (stream != nullptr) log_of(*stream).gaps.erase(write);
}

void advance(State& state, Operation& stream) {
  if (stream.is_ending()) return;
  const Log& log = log_of(stream);
  trim(state, stream);
  if (stream.is_ending()) return;
  if (stream.offer.readers == 0) {
    const bool has_lost_chunks = log.loss && (log.written() >= log.loss_from || !log.writes.empty());
    if (has_lost_chunks || log.is_closed) end(state, stream, has_lost_chunks ? log.loss : std::nullopt);
    return;
  }
  admit_writes(state, stream);
  feed_all(state, stream);
}

void on_write_deadline(State& state, Operation& write) {
  const Operation& stream = *state.ops.find(write.parent);
  const Log& log = log_of(stream);
  const std::uint64_t absent = stream.offer.readers - stream.offer.lease_count;
  if (log.unread < log.window)
    return fail_write(
        state, write,
        timed_out(write, write.awaits_streams ? "the work on the tensor's stream" : "an earlier write",
                  " has not finished"));
  fail_write(
      state, write,
      timed_out(write, Reason::kWindowFull, format_size(log.unread), " are unread, and the window is ",
                format_size(log.window), absent > 0 ? cat(". ", absent, " reader(s) have not come") : ""));
}

void fail_write(State& state, Operation& write, const Error& why) {
  if (write.is_ending()) return;
  if (write.is_staging()) return pulls::fail(state, write, why);
  if (write.stage != Stage::kOpen) return state.finish(write, why);
  if (Operation* stream = live(state, write.parent)) abort(state, *stream, missing_chunk(why));
  offers::withdraw(state, write, why);
}

void on_write_ended(State& state, Operation& stream, Operation& write) {
  Log& log = log_of(stream);
  if (!write.in_line.is_linked()) return;
  const bool is_last = log.writes.back() == &write && !log.is_closed;
  write.in_line.unlink();
  if (stream.is_ending()) return;
  if (!write.outcome) {
    write.item->checksum = write.pull.checksum;
    write.outcome = attempt([&] { add_item(state, log, *write.item, 0); });
  }
  if (write.outcome && !TOWLINE_WITHOUT(aborting_at_a_gap)) {
    if (!is_last) return abort(state, stream, missing_chunk(*write.outcome));
    if (write.outcome->reason() != Reason::kByCaller) log.gaps.emplace(write.id, *write.outcome);
  }
  advance(state, stream);
}

bool tell_of_abort(State& state, Lease& reader, const std::string& key) {
  const LeaseTable::Abort* aborted = state.leases.aborts.find(key, state.now);
  if (aborted == nullptr || aborted->until <= state.now) return false;
  LeaseTable::Abort left = *aborted;
  offers::deny(state, reader, left.why);
  --left.readers > 0 ? state.leases.aborts.put(key, std::move(left), state.now)
                     : state.leases.aborts.erase(key);
  return true;
}

void on_reader(State& state, Operation& stream, Lease& reader) {
  reader.stage = Lease::Stage::kFollowing;
  reader.place.name = state.outbox->peer_name(reader.name.session);
  advance(state, stream);
}

// One that names no place has crossed its denial.
void on_next(State& state, const Session& session, const wire::Next& next) {
  Lease* reader = reader_at(state, session, next.request);
  if (reader == nullptr) return;
  Lease::Place& place = reader->place;
  if (next.read < place.read || next.read > place.sent) malformed("a stream's reader has lost count");
  if (std::exchange(place.read, next.read) < next.read) state.timers.clear(*reader);
  place.wants_more = (place.wants_more || next.wants_more) && !place.has_the_end;
  advance(state, *reader->offer);
}

void lend_chunk(State& state, Lease& lease, wire::RequestId place, std::uint64_t number) {
  const Lease* reader = reader_at(state, *state.peers.session(lease.name.session), place);
  const Log* log = reader != nullptr ? &log_of(*reader->offer) : nullptr;
  const bool is_due = log != nullptr && number >= reader->place.read && number < reader->place.sent;
  const Chunk* chunk = is_due ? &log->chunks[number - log->first] : nullptr;
  if (chunk == nullptr || chunk->item == nullptr)
    return offers::deny(
        state, lease, make_error(Code::kExpired, Reason::kLeaseEnded, "the stream no longer has that chunk"));
  Operation* lender = state.ops.find(chunk->lender);
  lender != nullptr ? offers::lend_from(state, lease, *lender)
                    : offers::lend(state, lease, state.items.hold(*chunk->item));
}

// Until the ttl has passed, another may take the place of one that is known to have had no chunk.
void on_reader_left(State& state, Operation& stream, const Lease& reader, const Outcome& why) {
  if (stream.is_ending()) return;
  Log& log = log_of(stream);
  const Lease::Place& place = reader.place;
  const bool has_all = place.has_the_end && place.read == place.sent;
  const bool has_closed = !why && state.open_session(reader.name.session) != nullptr;
  const bool takes_readers = stream.timer.when() != kNever;
  if (!has_all && takes_readers && (has_closed ? place.read : place.sent) == 0) return;
  --stream.offer.readers;
  has_all ? stream.offer.note_reader(place.name)
          : note_loss(log, why_it_left(state, reader, why), place.read + 1);
  advance(state, stream);
}

void retire(State& state, Operation& stream, const Error& why) {
  state.timers.clear(stream);
  if (stream.offer.lease_count == stream.offer.readers && !log_of(stream).is_closed) return;
  if (stream.offer.lease_count < stream.offer.readers) note_loss(log_of(stream), why, 0);
  stream.offer.readers = stream.offer.lease_count;
  if (log_of(stream).is_closed) {
    offers::unlist(state, stream, why);
    stream.stage = Stage::kRetired;
  }
  advance(state, stream);
}

void on_node_closing(State& state, Operation& stream, const Error& why) {
  if (!stream.is_ending()) log_of(stream).is_closed ? retire(state, stream, why) : abort(state, stream, why);
}

void abort(State& state, Operation& stream, const Error& why) {
  if (stream.is_ending()) return;
  const std::uint64_t absent = stream.offer.readers - stream.offer.lease_count;
  if (absent > 0 && !TOWLINE_WITHOUT(remembering_aborts))
    state.leases.aborts.put(stream.tag.key, {for_readers(why), absent, stream.began + stream.offer.ttl},
                            state.now);
  end(state, stream, why);
}

}  // namespace towline::protocol::streams
