#include <map>

#include "transport/stream/staging_server.h"
#include "transport/verbs/endpoints.h"

namespace towline::verbs {
namespace {

/// The source's end of a data connection. Its NICs serve the READs by themselves.
class VerbsServer final : public StagingServer {
 public:
  VerbsServer(std::shared_ptr<Fabric> fabric, net::Stream stream, const std::shared_ptr<NodeResources>& node,
              protocol::SessionId session)
      : StagingServer(std::move(stream), node, session, node->staging, wire::kStageBytes),
        fabric_(std::move(fabric)) {}

  Wait poll(Time now) override {
    for (auto& [nics, pair] : pairs_) {
      if (pair.connecting.is_done()) answer_join(pair);
    }
    return StagingServer::poll(now);
  }

  // The pairs go first, so that no READ reaches a ring whose key has passed to other memory.
  bool fence() override {
    std::pair all(take_held(), std::exchange(pairs_, {}));
    dispose(all);
    return true;
  }

 private:
  struct Pair {
    std::uint64_t id = 0;
    Task<std::shared_ptr<QueuePair>> connecting{};
    std::shared_ptr<QueuePair> connected{};
  };

  void on_message(wire::Message&& message) override {
    if (std::holds_alternative<wire::Survey>(message)) return answer(fabric_->ports());
    if (const auto* asked = std::get_if<wire::Join>(&message)) return join(*asked);
    StagingServer::on_message(std::move(message));
  }

  StagingRing::Make ring_maker(int device, bool on_host) override {
    return verbs::ring_maker(fabric_, device, on_host, true);
  }

  void join(const wire::Join& join) {
    if (join.reader_nic >= wire::kMaxNics || join.source_nic >= fabric_->ports().ports.size())
      malformed("a request for a queue pair is malformed");
    Pair& pair = pairs_[{join.reader_nic, join.source_nic}];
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

  const std::shared_ptr<Fabric> fabric_;
  std::map<std::pair<std::uint8_t, std::uint8_t>, Pair> pairs_;
};

}  // namespace

std::shared_ptr<StreamEndpoint> make_server(std::shared_ptr<Fabric> fabric, net::Stream stream,
                                            const std::shared_ptr<NodeResources>& node,
                                            protocol::SessionId session) {
  return std::make_shared<VerbsServer>(std::move(fabric), std::move(stream), node, session);
}

}  // namespace towline::verbs
