#include "transport/stream/staging_server.h"

namespace towline {

Endpoint::Wait StagingServer::poll(Time now) {
  for (std::uint32_t slot = 0; slot < wire::kStageSlots; ++slot) {
    if (held_.copies.at(slot).is_done()) answer_stage(slot);
  }
  return StreamServer::poll(now);
}

bool StagingServer::fence() {
  dispose(held_);
  return true;
}

void StagingServer::on_message(wire::Message&& message) {
  if (const auto* asked = std::get_if<wire::Stage>(&message)) return stage(*asked);
  StreamServer::on_message(std::move(message));
}

// Only the reader knows when it has read a slot, so a slot and a ring stay as they are until it says so.
void StagingServer::stage(const wire::Stage& stage) {
  if (stage.slot == wire::Stage::kDone) {
    dispose(held_.rings);
    return answer(wire::Staged{});
  }
  if (stage.slot >= wire::kStageSlots || stage.range.length == 0 || stage.range.length > slot_bytes_ ||
      held_.copies.at(stage.slot)) {
    malformed("a chunk to stage does not fit the ring");
  }
  const LeaseIndex::Found source = node().leases.find({session(), stage.request}, stage.range);
  if (!source.memory) return answer(wire::Staged{stage.slot, source.ended()});
  const int device = source.memory->layout.stretch_at(stage.range.offset).device;
  const bool on_host = stage.on_host || device == kHost;
  std::shared_ptr<StagingRing>& ring = held_.rings[{device, on_host}];
  const Outcome problem = attempt([&] {
    if (!ring) ring = std::make_shared<StagingRing>(pool_, slot_bytes_, ring_maker(device, on_host));
  });
  if (problem)
    return answer(wire::Staged{.slot = stage.slot, .is_crowded = true, .problem = problem->what()});
  held_.copies.at(stage.slot) = {
      *this, [ring, source, stage] {
        ring->prepare();
        return wire::Staged{stage.slot, source.gather(stage.range, ring->data(stage.slot), ring->device()),
                            wire::remote_region(*ring->exported())};
      }};
}

void StagingServer::answer_stage(std::uint32_t slot) {
  wire::Staged staged{slot};
  const Outcome problem = attempt([&] { staged = held_.copies.at(slot).take(); });
  if (problem) staged.problem = problem->what();
  staged.is_crowded = !problem && pool_.is_short();
  answer(std::move(staged));
}

}  // namespace towline
