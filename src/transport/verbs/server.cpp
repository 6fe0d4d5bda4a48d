#include "transport/stream/server.h"

#include <map>

#include "memory/copy.h"
#include "transport/verbs/endpoints.h"
#include "transport/verbs/staging_ring.h"
#include "transport/verbs/task.h"

namespace towline::verbs {
namespace {

/// The source's end of a data connection. Its NICs serve the READs by themselves.
class VerbsServer final : public StreamServer {
 public:
  VerbsServer(std::shared_ptr<Fabric> fabric, net::Stream stream, std::shared_ptr<NodeResources> node,
              protocol::SessionId session)
      : StreamServer(std::move(stream), std::move(node), session), fabric_(std::move(fabric)) {}

  Wait poll(Time now) override {
    for (auto& [nics, pair] : held_.pairs) {
      if (pair.connecting.is_done()) answer_join(pair);
    }
    for (std::uint32_t slot = 0; slot < wire::kStageSlots; ++slot) {
      if (held_.copies[slot].is_done()) answer_stage(slot);
    }
    return StreamServer::poll(now);
  }

  bool fence() override {
    dispose(held_);
    return true;
  }

 private:
  struct Pair {
    std::uint64_t id = 0;
    Task<std::shared_ptr<QueuePair>> connecting{};
    std::shared_ptr<QueuePair> connected{};
  };
  /// The pairs go first, so that no READ reaches a ring whose key has passed to other memory.
  struct Held {
    StagingRings rings;
    std::array<Task<wire::Staged>, wire::kStageSlots> copies;
    std::map<std::pair<std::uint8_t, std::uint8_t>, Pair> pairs;
  };

  void on_message(wire::Message&& message) override {
    if (std::holds_alternative<wire::Survey>(message)) return answer(fabric_->ports());
    if (const auto* asked = std::get_if<wire::Join>(&message)) return join(*asked);
    if (const auto* asked = std::get_if<wire::Stage>(&message)) return stage(*asked);
    StreamServer::on_message(std::move(message));
  }

  void join(const wire::Join& join) {
    if (join.reader_nic >= wire::kMaxNics || join.source_nic >= fabric_->ports().ports.size())
      fail(Code::kRefused, Reason::kMalformed, "a request for a queue pair is malformed");
    Pair& pair = held_.pairs[{join.reader_nic, join.source_nic}];
    if (pair.id != 0 && !pair.connected) answer(wire::Joined{.id = pair.id, .problem = "it was replaced"});
    if (pair.id != 0) dispose(pair);
    if (join.id == 0) return answer(wire::Joined{});
    pair = {join.id, {fabric_->connecting(), session(), *this, [fabric = fabric_, join] {
                        auto made = fabric->create_pair(join.source_nic, Nic::Role::kSource);
                        made->connect(join.end);
                        return made;
                      }}};
  }

  void answer_join(Pair& pair) {
    wire::Joined joined{.id = pair.id, .is_crowded = fabric_->is_crowded()};
    if (const Outcome problem = attempt([&] { pair.connected = pair.connecting.take(); })) {
      joined.problem = problem->what();
      pair = {};
    } else {
      joined.end = pair.connected->end();
    }
    answer(std::move(joined));
  }

  // Only the reader knows when its READs have ended, so a slot and a ring stay as they are until it says so.
  void stage(const wire::Stage& stage) {
    if (stage.slot == wire::Stage::kDone) {
      dispose(held_.rings);
      return answer(wire::Staged{});
    }
    if (stage.slot >= wire::kStageSlots || stage.range.length == 0 ||
        stage.range.length > wire::kStageBytes || held_.copies[stage.slot].is_running() ||
        held_.copies[stage.slot].is_done()) {
      fail(Code::kRefused, Reason::kMalformed, "a chunk to stage does not fit the ring");
    }
    const LeaseIndex::Found source = node().leases.find({session(), stage.request}, stage.range);
    if (!source.memory) return answer(wire::Staged{stage.slot, source.ended()});
    const int device = source.memory->layout.device();
    std::shared_ptr<StagingRing> ring;
    if (const Outcome problem = attempt([&] { ring = held_.rings.get(node().staging, device); }))
      return answer(wire::Staged{.slot = stage.slot, .is_crowded = true, .problem = problem->what()});
    held_.copies[stage.slot] = {
        *node().pool, session(), *this, [fabric = fabric_, ring, source, stage, device] {
          ring->prepare(*fabric, device, true);
          const auto copy = [&] { gather(source.memory->layout, stage.range, ring->data(stage.slot)); };
          return wire::Staged{stage.slot, source.read(copy), ring->region(stage.slot, Right::kRead)};
        }};
  }

  void answer_stage(std::uint32_t slot) {
    wire::Staged staged{slot};
    const Outcome problem = attempt([&] { staged = held_.copies[slot].take(); });
    if (problem) staged.problem = problem->what();
    staged.is_crowded = !problem && node().staging.is_short();
    answer(std::move(staged));
  }

  const std::shared_ptr<Fabric> fabric_;
  Held held_;
};

}  // namespace

std::shared_ptr<StreamEndpoint> make_server(std::shared_ptr<Fabric> fabric, net::Stream stream,
                                            std::shared_ptr<NodeResources> node,
                                            protocol::SessionId session) {
  return std::make_shared<VerbsServer>(std::move(fabric), std::move(stream), std::move(node), session);
}

}  // namespace towline::verbs
