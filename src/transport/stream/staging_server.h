#pragma once

#include "transport/staging_ring.h"
#include "transport/stream/server.h"
#include "transport/task.h"

namespace towline {

/// The source's end of a data connection whose reader copies by itself. What that cannot reach, this end
/// copies into a ring that it can.
class StagingServer : public StreamServer {
 public:
  StagingServer(net::Stream stream, std::shared_ptr<NodeResources> node, protocol::SessionId session,
                StagingPool& pool, std::uint64_t slot_bytes)
      : StreamServer(std::move(stream), std::move(node), session), pool_(pool), slot_bytes_(slot_bytes) {}

  Wait poll(Time now) override;
  bool fence() override;

 protected:
  void on_message(wire::Message&& message) override;
  virtual StagingRing::Make ring_maker(int device, bool on_host) = 0;
  const StagingRings& rings() const { return held_.rings; }

  struct Held {
    StagingRings rings;
    std::array<Task<wire::Staged>, wire::kStageSlots> copies;
  };
  /// For a `fence` that has to release something else first.
  Held take_held() { return std::exchange(held_, {}); }

 private:
  void stage(const wire::Stage& stage);
  void answer_stage(std::uint32_t slot);

  StagingPool& pool_;
  const std::uint64_t slot_bytes_;
  Held held_;
};

}  // namespace towline
