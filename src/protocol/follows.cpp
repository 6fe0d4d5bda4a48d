#include "protocol/follows.h"

#include "base/safeguard.h"
#include "memory/checksum.h"
#include "memory/copy.h"
#include "protocol/errors.h"
#include "protocol/parts.h"
#include "protocol/pulls.h"
#include "protocol/streams.h"

namespace towline::protocol::follows {
namespace {

// The writer hears of small chunks that were read after this long, or after this share of its window.
constexpr Duration kReportDelay = std::chrono::milliseconds(2);
constexpr std::uint64_t kReportsInAWindow = 4;
constexpr Duration kCauseDelay = std::chrono::seconds(1);

struct Known {
  std::uint64_t number;
  std::shared_ptr<const Manifest> manifest;
  /// False if it has to be fetched.
  bool is_here;
  std::vector<Tensor> tensors{};
  /// Set if it was given back: what had been read of it.
  std::unique_ptr<Choice> choice{};
};

struct Inbox final : Operation::Details {
  std::deque<Known> chunks;
  /// Only the first goes on.
  List<Operation> reads;
  /// The numbers of chunks that have been announced, and read, and reported as read.
  std::uint64_t known = 0;
  std::uint64_t read = 0;
  std::uint64_t reported = 0;
  std::uint64_t unreported_cost = 0;
  /// Zero until the writer has answered.
  std::uint64_t window = 0;
  bool has_asked = true;
  bool has_the_end = false;
  Outcome loss;
};

Inbox& inbox_of(const Operation& follow) { return static_cast<Inbox&>(*follow.details); }

Operation* live(const State& state, OpId id) { return state.ops.find_live(id, Role::kFollow); }

void report(State& state, Operation& follow, bool wants_more) {
  Inbox& inbox = inbox_of(follow);
  state.send(follow.session, wire::Next{follow.id, inbox.reported = inbox.read, wants_more});
  inbox.unreported_cost = 0;
  inbox.has_asked = inbox.has_asked || wants_more;
  state.timers.clear(follow);
}

void leave(State& state, Operation& follow) {
  const Inbox& inbox = inbox_of(follow);
  if (inbox.read > inbox.reported) report(state, follow, false);
  state.send(std::exchange(follow.session, 0), wire::Release{follow.id});
  follow.use.link.unlink();
}

void tell_writer(State& state, Operation& follow) {
  const Inbox& inbox = inbox_of(follow);
  if (follow.session == 0) return;
  const bool has_all = inbox.read == inbox.known;
  if (has_all && inbox.has_the_end) return leave(state, follow);
  if (has_all && !inbox.has_asked) return report(state, follow, true);
  if (inbox.read == inbox.reported) return;
  if (inbox.unreported_cost >= inbox.window / kReportsInAWindow) return report(state, follow, false);
  if (follow.timer.when() == kNever) state.timers.set(follow, state.now + kReportDelay);
}

// The writer may be waiting to reuse the memory of a chunk that was fetched.
void count_read(Inbox& inbox, const Known& chunk) {
  inbox.read = std::max(inbox.read, chunk.number + 1);
  if (!chunk.choice)
    inbox.unreported_cost += chunk.is_here ? streams::cost_of(*chunk.manifest) : inbox.window;
}

bool belongs_on_a_gpu(const State& state, const Known& chunk) {
  return !chunk.tensors.empty() && chunk.tensors.front().device != state.items.pool()->device();
}

Item& add_item(State& state, std::shared_ptr<const Manifest> manifest, Layout layout,
               std::vector<Tensor> tensors) {
  auto item = std::make_unique<Item>(Item::Kind::kTensors, std::move(manifest), std::move(layout));
  item->tensors = std::move(tensors);
  return state.items.add(std::move(item));
}

void give_room(State& state, Operation& read, const std::shared_ptr<const Manifest>& manifest) {
  if (state.items.pool()->device() != kHost || manifest->payload_bytes() > state.small_bytes) {
    read.item =
        &state.items.reserve(manifest, {Use::kReceived, manifest->placed_bytes(), read.tag.key}, read.id);
    return;
  }
  const std::vector<Tensor> tensors = manifest->allocate();
  read.item = &add_item(state, manifest, Layout::of(tensors), tensors);
}

void copy_from_here(State& state, Operation& read, const Known& chunk) {
  const bool is_chosen = read.pull.choice == (chunk.choice ? *chunk.choice : Choice());
  if (!is_chosen && chunk.choice && !chunk.choice->is_whole()) {
    fail(Code::kInvalidArgument, Reason::kMismatch,
         "a read that was given up has kept only a part of this chunk", hint("ask for the same part"));
  }
  const parts::Excerpt part = is_chosen
                                  ? parts::Excerpt{chunk.manifest, Layout::of(chunk.tensors), {}}
                                  : parts::excerpt(state, *chunk.manifest, chunk.tensors, read.pull.choice);
  if (read.item == nullptr && (!is_chosen || belongs_on_a_gpu(state, chunk)))
    give_room(state, read, part.manifest);
  Item& source = add_item(state, part.manifest, part.layout, chunk.tensors);
  pulls::hand(state, read, source, chunk.manifest->metadata,
              read.waits() ? std::max(read.deadline(), state.now + kFenceTimeout) : kNever);
  state.items.let_go(source);
}

void begin(State& state, const Operation& follow, Operation& read) {
  const Known& chunk = inbox_of(follow).chunks.front();
  read.number = chunk.number;
  if (chunk.is_here) {
    if (const Outcome problem = attempt([&] { copy_from_here(state, read, chunk); }))
      pulls::fail(state, read, *problem);
    return;
  }
  read.pull.push = follow.id;
  pulls::fetch(state, read, follow.session, read.waits() ? read.deadline() : state.now + state.max_lease);
}

void advance(State& state, Operation& follow) {
  const Inbox& inbox = inbox_of(follow);
  if (Operation* read = inbox.reads.front(); read != nullptr && read->role == Role::kNext) {
    const bool has_chunk = !inbox.chunks.empty() && (inbox.chunks.front().is_here || !inbox.loss);
    if (has_chunk && !read->outcome) {
      begin(state, follow, *read);
    } else if (inbox.chunks.empty() && inbox.has_the_end) {
      state.finish(*read, make_error(Code::kNotFound, Reason::kStreamEnded, "the stream has ended"));
    } else if (inbox.loss) {
      state.finish(*read, inbox.loss);
    }
  }
  tell_writer(state, follow);
}

Known receive(State& state, Session& session, std::shared_ptr<const Manifest> manifest,
              const wire::Chunk& sent) {
  Known chunk{0, std::move(manifest), sent.is_inline};
  if (!sent.is_inline) return chunk;
  const std::uint64_t size = sent.payload.bytes.size();
  if (size != chunk.manifest->payload_bytes() || size > wire::kMaxInlineBytes)
    malformed("the peer sent a payload of the wrong size");
  if (state.verifies && sent.checksum == 0) throw lacks_checksum();
  chunk.tensors = chunk.manifest->allocate();
  const Layout layout = Layout::of(chunk.tensors);
  if (size > 0) copy(Layout::of_bytes(sent.payload.bytes), layout, {0, size});
  if (sent.checksum != 0) Checksum::compare(sent.checksum, Checksum::of(layout));
  session.bytes_received += size;
  state.chunk_bytes.at(static_cast<std::size_t>(state.outbox->transport(session.id))) += size;
  state.chunk_bytes_verified += sent.checksum != 0 ? size : 0;
  return chunk;
}

}  // namespace

std::unique_ptr<Operation::Details> details() { return std::make_unique<Inbox>(); }

void start(State& state, Operation& follow) {
  state.ops.set_role(follow, Role::kFollow);
  state.peers.use(follow.use, follow.address, follow.id, state.now);
  on_connected(state, follow);
}

void on_connected(State& state, Operation& follow) {
  const Session* session = follow.use.peer->session;
  if (follow.stage != Stage::kConnecting || session == nullptr) return;
  follow.stage = Stage::kAsking;
  follow.session = session->id;
  state.send(session->id, wire::Get{.request = follow.id,
                                    .key = follow.tag.key,
                                    .abilities = {.verify = state.verifies},
                                    .want = wire::Want::kStream});
}

void on_lost(State& state, Operation& follow, const Error& why) {
  Inbox& inbox = inbox_of(follow);
  if (!follow.use.link.is_linked()) return;
  leave(state, follow);
  follow.stage = Stage::kRetired;
  inbox.loss = why;
  if (Operation* read = inbox.reads.front();
      read != nullptr && read->role == Role::kPull && read->pull.push != 0)
    pulls::fail(state, *read, why);
  advance(state, follow);
}

void on_chunks(State& state, Session& session, wire::Chunks& batch) {
  Operation* follow = live(state, batch.request);
  if (follow == nullptr || follow->session != session.id) return;
  Inbox& inbox = inbox_of(*follow);
  if (!std::exchange(inbox.has_asked, false) || batch.window == 0) malformed("chunks came out of turn");
  inbox.window = batch.window;
  const Outcome problem = attempt([&] {
    std::shared_ptr<const Manifest> manifest;
    for (std::uint64_t weight = 0; const wire::Chunk& sent : batch.chunks) {
      if (weight >= streams::kBatchWeight && !TOWLINE_WITHOUT(weight_of_a_batch))
        malformed("a batch of chunks is too large");
      if (sent.manifest) (manifest = sent.manifest)->check();
      if (!manifest) malformed("a chunk names no tensors");
      weight += streams::weight_of(*manifest, sent.payload.bytes.size());
      inbox.chunks.push_back(receive(state, session, manifest, sent));
      inbox.chunks.back().number = inbox.known++;
    }
    inbox.has_the_end = batch.is_last;
  });
  problem ? on_lost(state, *follow, *problem) : advance(state, *follow);
}

void on_timer(State& state, Operation& follow) { report(state, follow, false); }

void stop(State& state, Operation& follow, const Error& why) {
  if (follow.use.link.is_linked()) leave(state, follow);
  std::vector<OpId> reads;
  for (const Operation& read : inbox_of(follow).reads) reads.push_back(read.id);
  state.ops.set_role(follow, Role::kNext);  // A node that closes waits for it now, as for its reads.
  state.wind_down(follow, why);
  state.sweep(std::move(reads), [&state, why](OpId id) {
    if (Operation* read = state.ops.find(id)) pulls::fail(state, *read, why);
  });
}

std::optional<Taken> try_read(State& state, OpId id) {
  Operation* follow = state.is_closing ? nullptr : live(state, id);
  if (follow == nullptr) return std::nullopt;
  Inbox& inbox = inbox_of(*follow);
  if (inbox.chunks.empty() || !inbox.reads.empty()) return std::nullopt;
  Known& chunk = inbox.chunks.front();
  if (!chunk.is_here || chunk.choice || belongs_on_a_gpu(state, chunk)) return std::nullopt;
  count_read(inbox, chunk);
  Taken taken{chunk.number, std::move(chunk.manifest), std::move(chunk.tensors)};
  inbox.chunks.pop_front();
  tell_writer(state, *follow);
  return taken;
}

void read(State& state, Operation& read) {
  Operation* follow = live(state, std::exchange(read.parent, 0));
  if (follow == nullptr)
    return state.finish(
        read, make_error(Code::kCancelled, Reason::kByCaller, "the reader has been closed or cancelled"));
  follow->adopt(read);
  state.ops.set_role(read, Role::kNext);
  state.timers.set(read, read.deadline());
  inbox_of(*follow).reads.push_back(read.in_line);
  advance(state, *follow);
}

void await_cause(State& state, Operation& read, const Error& why) {
  state.ops.set_role(read, Role::kNext);
  read.stage = Stage::kAsking;
  read.session = 0;
  read.outcome = why;
  state.timers.set(read, std::min(read.timer.when(), state.now + kCauseDelay));
}

void on_read_deadline(State& state, Operation& read) {
  if (read.outcome) return state.finish(read, read.outcome);
  const Operation& follow = *state.ops.find(read.parent);
  const auto late = [&](const auto&... cause) {
    return read.waits() ? timed_out(read, cause...) : make_error(Code::kNotFound, cause...);
  };
  if (follow.stage == Stage::kConnecting && !follow.is_ending())
    return state.finish(read, late(follow.use.peer->why_absent()));
  if (inbox_of(follow).window == 0 && follow.pull.why_absent)
    return state.finish(read, late(*follow.pull.why_absent));
  state.finish(read, inbox_of(follow).window == 0
                         ? late(Reason::kKeyNotOffered,
                                "the peer was reached, but has no such stream, or that has all its readers")
                         : late(Reason::kNoChunk, "the writer has written no further chunk"));
}

// A chunk that was given back meanwhile may have come before this read's.
void on_read_ended(State& state, Operation& follow, Operation& read) {
  Inbox& inbox = inbox_of(follow);
  read.in_line.unlink();
  if (follow.is_ending()) return;
  const bool has_begun = read.pull.manifest != nullptr;
  if (!read.outcome || (has_begun && TOWLINE_WITHOUT(keeping_chunk_of_failed_read))) {
    const auto chunk = std::ranges::find(inbox.chunks, read.number, &Known::number);
    count_read(inbox, *chunk);
    inbox.chunks.erase(chunk);
  }
  state.later([&state, id = follow.id] {
    if (Operation* later = live(state, id)) advance(state, *later);
  });
}

void give_back(State& state, const Operation& read, Item& item) {
  Operation* follow = live(state, read.parent);
  const Outcome problem = follow == nullptr ? std::nullopt : attempt([&] {
    // The pool's memory needs an owner to stay there, so this is the rare chunk that could not even be
    // mapped.
    if (item.kind == Item::Kind::kPooled)
      fail(Code::kUnavailable, Reason::kOutOfResources, "a chunk was lost, as it could not be mapped");
    std::deque<Known>& chunks = inbox_of(*follow).chunks;
    chunks.insert(
        std::ranges::upper_bound(chunks, read.number, {}, &Known::number),
        {read.number, item.manifest, true, item.tensors, std::make_unique<Choice>(read.pull.choice)});
  });
  state.items.let_go(item);
  if (follow != nullptr) problem ? stop(state, *follow, *problem) : advance(state, *follow);
}

}  // namespace towline::protocol::follows
