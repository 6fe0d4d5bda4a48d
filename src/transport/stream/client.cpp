#include "transport/stream/client.h"

#include <sched.h>

#include <algorithm>

#include "base/safeguard.h"
#include "base/spin.h"
#include "memory/copy.h"
#include "memory/cursor.h"
#include "memory/host_copy.h"
#include "transport/worker.h"

namespace towline {
namespace {

// A shorter transfer leaves cores idle. They would draw the reader away, and the source would chase it.
constexpr std::uint64_t kHopFrom = 4 * StreamEndpoint::kRingSlotBytes;

[[noreturn]] void refuse_answer() { malformed("an answer came out of turn"); }

}  // namespace

std::uint64_t StreamClient::room() const {
  return asked_.size() >= window() ? 0 : is_local() ? kRingSlotBytes : kChunkBytes;
}

void StreamClient::post(ChunkRequest chunk) {
  wire::Fetch fetch{.request = chunk->request,
                    .offset = chunk->range.offset,
                    .length = chunk->range.length,
                    .takes_lent = !node().isolate,
                    .slot = wire::kNoSlot,
                    .needed_pace = static_cast<std::uint64_t>(std::min(chunk->needed_pace, 1e18)),
                    .has_faulted = chunk->transfer->has_faulted()};
  if (takes_ring_ && asked_.size() < window()) fetch.slot = static_cast<std::uint8_t>(posted_++ % window());
  if (takes_turns() && chunk->transfer->destination().size() > kHopFrom)
    fetch.core = static_cast<std::uint32_t>(::sched_getcpu() + 1);
  start_waiting();
  asked_.push_back({std::move(chunk), fetch.slot});
  connection().queue(fetch);
}

void StreamClient::ask(wire::Message&& question) {
  start_waiting();
  ++questions_;
  connection().queue(std::move(question));
}

void StreamClient::start_waiting() {
  if (!awaits_source()) heard_at_ = Clock::now();
}

Endpoint::Wait StreamClient::poll(Time now) {
  if (connection().needs_a_writable_socket()) connection().flush();
  if (!asked_.empty()) Spinner::make_way(asked_.front().chunk->transfer->began());
  for (has_completed_ = false; receive();) {
    heard_at_ = now;
    if (has_completed_ || has_offloaded()) return kAgain;
  }
  const bool for_room = connection().needs_a_writable_socket();
  if (asked_.empty()) bounce_ = {};
  if (!awaits_source() || TOWLINE_WITHOUT(noticing_silent_connections)) return {true, for_room};
  if (now - heard_at_ >= node().patience) {
    fail(Code::kTimeout, Reason::kNoAnswer, "it has carried nothing for ", format_duration(node().patience));
  }
  return {true, for_room, heard_at_ + node().patience};
}

bool StreamClient::receive() {
  if (next_ == Next::kBytes) return receive_bytes();
  if (next_ != Next::kFrame) return receive_marker();
  const std::optional<std::string_view> frame = connection().receive_frame();
  if (!frame) return false;
  next_ = Next::kMarker;
  --questions_;
  has_completed_ = true;
  on_message(wire::decode(*frame));
  return true;
}

bool StreamClient::receive_marker() {
  std::uint8_t byte = 0;
  iovec piece{&byte, 1};
  std::vector<Fd> files;
  if (stream().receive_some({&piece, 1}, is_local() ? &files : nullptr) == 0) return false;
  const auto is = [&](wire::Marker marker) {
    return next_ == Next::kMarker && byte == static_cast<std::uint8_t>(marker);
  };
  if (is(wire::Marker::kBytes) && !asked_.empty() && asked_.front().chunk->range.length > 0) {
    rest_ = asked_.front().chunk->range;
    next_ = Next::kBytes;
  } else if (is(wire::Marker::kFrame) && questions_ > 0) {
    next_ = Next::kFrame;
  } else if (is(wire::Marker::kRing) && !files.empty()) {
    take_ring(files.front());
  } else if (is(wire::Marker::kFiles) && questions_ > 0) {
    files_ = std::move(files);
  } else if (is(wire::Marker::kNoRing)) {
    ring_.reset();
    has_completed_ = true;
  } else {
    on_answer(byte);
  }
  return true;
}

// If it cannot be mapped, as for want of a descriptor, the bytes come on the socket.
void StreamClient::take_ring(const Fd& file) {
  ring_.reset();
  takes_ring_ = !attempt([&] { ring_ = SharedMemory::open(file); });
  if (ring_ && ring_->size() != kRingSlots * kRingSlotBytes) malformed("the peer's ring has the wrong size");
  has_completed_ = true;
}

bool StreamClient::receive_bytes() {
  Transfer& transfer = *asked_.front().chunk->transfer;
  const Layout& layout = transfer.destination();
  if (layout.device() != kHost && !transfer.gate().is_closed()) return receive_for_device();
  // The kernel cannot be stopped in mid-copy when a permit lapses. And it fills scattered pages more slowly
  // than two copies do, of which the second bypasses the cache.
  const bool is_scattered = !layout.is_one_run() && layout.size() >= host::kStreamFrom;
  if (can_move_in_place(layout) && transfer.gate().admits_the_kernel() && !is_scattered) {
    if (const Gate::Pass pass{transfer.gate()}) {
      list_pieces(layout, rest_, pieces_);
      if (const auto received = unless_gone([&] { return stream().receive_some(pieces_); }))
        return note_received(*received);
    }
  }
  const std::span<char> scratch = worker()->scratch();
  iovec piece{scratch.data(), std::min<std::uint64_t>(scratch.size(), rest_.length)};
  const std::size_t received = stream().receive_some({&piece, 1});
  if (received > 0) land(scratch.data(), {rest_.offset, received});
  bounced_ = 0;
  return note_received(received);
}

// The pool empties a whole buffer at a time, while the socket's own takes in what follows.
bool StreamClient::receive_for_device() {
  if (!bounce_.memory) {
    offload_quietly([this, device = asked_.front().chunk->transfer->destination().device()] {
      bounce_ = node().staging.for_device(device, kChunkBytes);
    });
    return true;
  }
  iovec piece{bounce_.memory.get() + bounced_, std::min(bounce_.bytes - bounced_, rest_.length)};
  const std::size_t received = stream().receive_some({&piece, 1});
  if (!note_received(received)) return false;
  bounced_ += received;
  if (bounced_ < bounce_.bytes && rest_.length > 0) return true;
  const Range part{rest_.offset - bounced_, bounced_};
  bounced_ = 0;
  offload_quietly([this, part] { land(bounce_.memory.get(), part); });
  return true;
}

bool StreamClient::note_received(std::size_t bytes) {
  rest_ = {rest_.offset + bytes, rest_.length - bytes};
  if (rest_.length == 0) next_ = Next::kAnswer;
  return bytes > 0;
}

void StreamClient::on_answer(std::uint8_t byte) {
  const auto answer = static_cast<wire::Answer>(byte & ~wire::kYield);
  if (asked_.empty() || answer > wire::Answer::kLent) refuse_answer();
  const bool had_bytes = std::exchange(next_, Next::kMarker) == Next::kAnswer;
  const Asked& first = asked_.front();
  const bool is_in_ring = !had_bytes && first.chunk->range.length > 0 &&
                          (answer == wire::Answer::kHeld || answer == wire::Answer::kLent);
  has_completed_ = true;
  if (is_in_ring && !takes_ring_ && first.slot != wire::kNoSlot) return asked_.pop_front();
  if (is_in_ring && (!ring_ || first.slot == wire::kNoSlot)) refuse_answer();
  const auto finish = [this, is_in_ring, answer, must_yield = (byte & wire::kYield) != 0] {
    Asked& asked = asked_.front();
    if (is_in_ring) land(ring_->data() + asked.slot * kRingSlotBytes, asked.chunk->range);
    asked.chunk.complete(answer, must_yield);
    asked_.pop_front();
  };
  is_in_ring&& first.chunk->transfer->destination().device() != kHost ? offload_quietly(finish) : finish();
}

void StreamClient::land(const char* bytes, Range part) {
  const ChunkRequest& chunk = asked_.front().chunk;
  Transfer& transfer = *chunk->transfer;
  chunk.write([&] { scatter(bytes, transfer.destination(), part, transfer.gate()); });
}

// The time that a GPU takes is no silence of the source's.
void StreamClient::offload_quietly(std::function<void()> work) {
  offload([this, work = std::move(work)] {
    work();
    heard_at_ = Clock::now();
  });
}

}  // namespace towline
