#include "transport/stream/staging_client.h"

namespace towline {

std::uint32_t StagingClient::take_slot() {
  auto* const free = std::ranges::find(slots_, SlotState::kFree);
  if (free == slots_.end()) return kNoStageSlot;
  *free = SlotState::kTaken;
  return static_cast<std::uint32_t>(free - slots_.begin());
}

void StagingClient::free_slot(std::uint32_t slot, Time now) {
  if (slot == kNoStageSlot) return;
  slots_.at(slot) = SlotState::kFree;
  if (staged_at_ != kNever) staged_at_ = now;
}

void StagingClient::ask_to_stage(std::uint32_t slot, const ChunkRequest& chunk, bool on_host) {
  staged_at_ = Clock::now();
  ask(wire::Stage{slot, chunk->request, chunk->range, on_host});
  slots_.at(slot) = SlotState::kAsked;
}

void StagingClient::on_message(wire::Message&& message) {
  const auto* staged = std::get_if<wire::Staged>(&message);
  if (staged != nullptr && staged->slot == wire::Stage::kDone) return;
  if (staged == nullptr || staged->slot >= slots_.size() || slots_.at(staged->slot) != SlotState::kAsked)
    return StreamClient::on_message(std::move(message));

  slots_.at(staged->slot) = SlotState::kTaken;
  is_source_short_ = staged->is_crowded;
  if (!staged->problem.empty()) {
    const Reason reason = staged->is_crowded ? Reason::kNoRoom : Reason::kDevice;
    return on_staged(*staged,
                     make_error(Code::kUnavailable, reason, "at the peer, ", printable(staged->problem)));
  }
  const Range ring = staged->region.addresses;
  const bool is_a_ring = ring.length == wire::kStageSlots * slot_bytes_ && ring.end() >= ring.offset;
  if (staged->answer == wire::Answer::kHeld && !is_a_ring) malformed("the peer's ring is malformed");
  on_staged(*staged, std::nullopt);
}

Time StagingClient::retire_rings(Time now, Duration life) {
  if (staged_at_ == kNever || std::ranges::count(slots_, SlotState::kFree) < std::ssize(slots_))
    return kNever;
  if (now < staged_at_ + life) return staged_at_ + life;
  drop_rings();
  ask(wire::Stage{});
  return staged_at_ = kNever;
}

}  // namespace towline
