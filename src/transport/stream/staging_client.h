#pragma once

#include <array>

#include "transport/stream/client.h"

namespace towline {

/// The reader's end of a data connection whose chunks may pass through a ring, such as a `StagingServer`'s. A
/// chunk's slot has the same number in the rings of both ends.
class StagingClient : public StreamClient {
 public:
  StagingClient(net::Stream stream, std::shared_ptr<NodeResources> node, protocol::SessionId session,
                std::shared_ptr<ChunkQueue> queue, std::uint64_t slot_bytes)
      : StreamClient(std::move(stream), std::move(node), session, std::move(queue)),
        slot_bytes_(slot_bytes) {}

 protected:
  static constexpr std::uint32_t kNoStageSlot = wire::Stage::kDone;
  /// How long rings are kept without use, unless an end is short of staging memory.
  static constexpr Duration kRingLife = std::chrono::seconds(10);

  /// `kNoStageSlot` if all are taken.
  std::uint32_t take_slot();
  /// Ignores `kNoStageSlot`.
  void free_slot(std::uint32_t slot, Time now);
  /// Has the source copy a chunk into a slot that is taken. `on_staged` follows.
  void ask_to_stage(std::uint32_t slot, const ChunkRequest& chunk, bool on_host = false);
  /// Where the source has a ring, the answer kHeld means that the slot has the bytes. Any other means that
  /// the lease has ended.
  virtual void on_staged(const wire::Staged& staged, const Outcome& why_no_ring) = 0;
  void on_message(wire::Message&& message) override;

  /// This end has a ring of its own.
  void note_own_ring(Time now) { staged_at_ = now; }
  bool is_source_short() const { return is_source_short_; }
  /// Gives back the rings of both ends once no slot has been taken for `life`. Returns when to look again.
  Time retire_rings(Time now, Duration life);
  virtual void drop_rings() = 0;

 private:
  enum class SlotState : std::uint8_t { kFree, kTaken, kAsked };

  const std::uint64_t slot_bytes_;
  std::array<SlotState, wire::kStageSlots> slots_{};
  /// When a slot was last used; `kNever` while neither end has a ring.
  Time staged_at_ = kNever;
  bool is_source_short_ = false;
};

}  // namespace towline
