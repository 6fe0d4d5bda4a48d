#include "transport/stream/server.h"

#include <algorithm>

#include "base/machine.h"
#include "base/safeguard.h"
#include "memory/cursor.h"
#include "transport/worker.h"

namespace towline {
namespace {

// For less, a pipe and the confirmation of the lease cost more than the copy that they save.
constexpr std::uint64_t kLendFrom = 2 * kMiB;
// How long a ring or a stage is kept without use: if staging memory is short, and otherwise.
constexpr Duration kShortStagingLife = std::chrono::seconds(1);
constexpr Duration kStagingLife = std::chrono::seconds(10);

}  // namespace

Endpoint::Wait StreamServer::poll(Time now) {
  if (!reply_) {
    if (!flush(false)) return wait(true, now);
    if (!receive(now)) return wait(false, now);
  }
  if (reply_) {
    if (has_offloaded() || !send_bytes()) return wait(true, now);
    finish(now);
  }
  if (!flush(false)) return wait(true, now);
  return connection().unread().empty() ? wait(false, now) : kAgain;
}

void StreamServer::answer(wire::Message&& message) {
  between_replies_ += static_cast<char>(wire::Marker::kFrame) + wire::encode(std::move(message));
}

bool StreamServer::receive(Time now) {
  std::optional<std::string_view> frame = connection().next_frame();
  if (!frame && connection().receive()) frame = connection().next_frame();
  if (!frame) return false;
  wire::Message message = wire::decode(*frame);
  if (const auto* fetch = std::get_if<wire::Fetch>(&message)) {
    begin(*fetch, now);
  } else {
    on_message(std::move(message));
  }
  return true;
}

void StreamServer::begin(wire::Fetch fetch, Time now) {
  if (fetch.length > wire::kMaxFetchBytes) malformed("a fetch is too large");
  if (fetch.has_faulted) guard_copies();
  LeaseIndex::Found source = node().leases.find({session(), fetch.request}, fetch.chunk());
  const bool is_unchecked = fetch.length == 0 && TOWLINE_WITHOUT(empty_fetch_check);
  const wire::Answer held = is_unchecked ? wire::Answer::kHeld : source.read([] {});
  reply_ = std::make_unique<Reply>(Reply{fetch, std::move(source), held});
  Reply& reply = *reply_;
  if (held != wire::Answer::kHeld || fetch.length == 0) return;
  const std::shared_ptr<LeasedMemory>& memory = reply.source.memory;
  if (!is_local()) node().outbound.count(fetch.length, now);
  if (fetch.needed_pace > 0)
    node().outbound.bid({session(), static_cast<double>(fetch.needed_pace), reply.source.began,
                         std::shared_ptr<Gate>(memory, &memory->gate)},
                        now);

  if (is_local() && fetch.slot < kRingSlots && fetch.length <= kRingSlotBytes && has_ring()) {
    staged_at_ = now;
    const auto fill = [this, range = fetch.chunk(), slot = staging_->data() + fetch.slot * kRingSlotBytes] {
      reply_->answer = reply_->source.gather(range, slot);
    };
    if (memory->layout.device() != kHost) return offload(fill);
    if (fetch.core != 0 && !node().isolate) hop_to(fetch.core - 1);
    return fill();
  }

  reply.rest = fetch.chunk();
  connection().outbox() += static_cast<char>(wire::Marker::kBytes);
  if (!may_lend() || !memory->layout.is_fine() || fetch.slot >= kWindow || fetch.length > kChunkBytes) return;
  // Short runs are packed into a slot, and the socket is lent that. The slot stays as it is until the reader
  // names it again, so this needs no confirmation. The kernel keeps lent pages, even if the stage is
  // unmapped.
  if (!staging_) staging_ = node().staging.try_share("towline-stage", kWindow * kChunkBytes);
  if (!staging_) return;
  staging_->close_file();
  staged_at_ = now;
  const std::uint64_t slot = TOWLINE_WITHOUT(slot_of_packed_bytes) ? 0 : fetch.slot;
  reply.packed = pack({staging_->data() + slot * kChunkBytes, kChunkBytes});
}

// Each fetch names a free slot, so the ring needs no shared counters, and the reader no right to write.
bool StreamServer::has_ring() {
  if (staging_) return true;
  const auto ring = node().staging.try_share("towline-ring", kRingSlots * kRingSlotBytes);
  if (!ring || ring->file() < 0) return false;
  attempt([&] {
    if (send_files(wire::Marker::kRing, std::array{ring->file()})) staging_ = ring;
  });
  ring->close_file();
  return staging_ != nullptr;
}

bool StreamServer::send_files(wire::Marker marker, std::span<const int> files) {
  iovec piece{&marker, sizeof marker};
  return stream().send_some({&piece, 1}, 0, files) > 0;
}

bool StreamServer::may_lend() {
  const Layout& layout = reply_->source.memory->layout;
  return reply_->fetch.takes_lent && !node().isolate && !is_local() && !stream().is_encrypted() &&
         layout.size() >= kLendFrom && layout.device() == kHost;
}

bool StreamServer::send_bytes() {
  if (reply_->rest.length == 0) return true;
  if (!flush(true)) return false;
  for (Splicer splicer; reply_->rest.length > 0;) {
    if (!(reply_->packed.empty() ? send_part(splicer) : send_packed(splicer)) || splicer.is_full())
      return false;
  }
  return true;
}

bool StreamServer::send_part(Splicer& splicer) {
  Reply& reply = *reply_;
  LeasedMemory& memory = *reply.source.memory;
  const bool is_held = reply.answer == wire::Answer::kHeld;
  if (is_held && memory.layout.device() != kHost) {
    offload([this] {
      StagingPool::Buffer& bounce = reply_->bounce;
      if (!bounce.memory)
        bounce = node().staging.for_device(reply_->source.memory->layout.device(), kChunkBytes);
      reply_->packed = pack({bounce.memory.get(), bounce.bytes});
    });
    return false;
  }
  if (const Gate::Pass pass{memory.gate}; pass && is_held && can_move_in_place(memory.layout)) {
    list_pieces(memory.layout, reply.rest, pieces_);
    const std::size_t lent = may_lend() ? splicer.lend(stream().socket(), pieces_) : 0;
    reply.has_lent_pages = reply.has_lent_pages || lent > 0;
    if (lent > 0 || splicer.is_full()) return note_sent(lent);
    if (const auto sent = unless_gone([&] { return stream().send_some(pieces_, MSG_MORE); }))
      return note_sent(*sent);
  }
  // The scratch is another endpoint's in the next turn, so what the socket leaves is packed again.
  for (std::span<char> packed = pack(worker()->scratch()); !packed.empty();) {
    iovec piece{packed.data(), packed.size()};
    const std::size_t sent = stream().send_some({&piece, 1}, MSG_MORE);
    if (!note_sent(sent)) return false;
    packed = packed.subspan(sent);
  }
  return true;
}

bool StreamServer::send_packed(Splicer& splicer) {
  iovec piece{reply_->packed.data(), reply_->packed.size()};
  std::size_t sent = may_lend() ? splicer.lend(stream().socket(), {&piece, 1}) : 0;
  if (sent == 0 && !splicer.is_full()) sent = stream().send_some({&piece, 1}, MSG_MORE);
  reply_->packed = reply_->packed.subspan(sent);
  return note_sent(sent);
}

bool StreamServer::note_sent(std::size_t bytes) {
  reply_->rest = {reply_->rest.offset + bytes, reply_->rest.length - bytes};
  return bytes > 0;
}

// The next bytes of the reply, which are zeros once the lease has ended.
std::span<char> StreamServer::pack(std::span<char> buffer) {
  Reply& reply = *reply_;
  const std::span<char> part = buffer.first(std::min<std::uint64_t>(buffer.size(), reply.rest.length));
  if (reply.answer == wire::Answer::kHeld) {
    reply.answer = reply.source.gather({reply.rest.offset, part.size()}, part.data());
  }
  if (reply.answer != wire::Answer::kHeld && !TOWLINE_WITHOUT(padding_with_zeros)) std::ranges::fill(part, 0);
  return part;
}

void StreamServer::finish(Time now) {
  const bool is_lent = reply_->answer == wire::Answer::kHeld && reply_->has_lent_pages;
  const auto byte = static_cast<std::uint8_t>(is_lent ? wire::Answer::kLent : reply_->answer);
  connection().outbox() +=
      static_cast<char>(byte | (node().outbound.must_yield(session(), now) ? wire::kYield : 0));
  reply_.reset();
}

bool StreamServer::flush(bool has_more) {
  if (!reply_ && !between_replies_.empty()) connection().outbox() += std::exchange(between_replies_, {});
  if (connection().needs_a_writable_socket()) connection().flush(has_more);
  return !connection().needs_a_writable_socket();
}

// Meanwhile a ring or a stage that is not in use goes back, also if that is because the reader has stalled.
Endpoint::Wait StreamServer::wait(bool for_room, Time now) {
  if (!staging_ || has_offloaded()) return {!for_room, for_room};
  if (now - staged_at_ < (node().staging.is_short() ? kShortStagingLife : kStagingLife))
    return {!for_room, for_room, now + kShortStagingLife};
  staging_.reset();
  if (is_local()) between_replies_ += static_cast<char>(wire::Marker::kNoRing);
  if (reply_ && !reply_->bounce.memory) reply_->packed = {};
  return kAgain;
}

}  // namespace towline
