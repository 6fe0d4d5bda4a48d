// A real network, whose turns the test takes.
#include "node/network.h"

#include <mutex>

#include "base/options.h"
#include "protocol/writes.h"
#include "support.h"
#include "towline/node.h"

namespace towline {
namespace {

TEST(Network, ATurnThatStallsDoesNotStretchThePermit) {
  const Node target({.pool = 0, .peer_timeout = Seconds(60)});
  const Options options = resolved({.pool = 0, .peer_timeout = Seconds(5)});
  const auto pool = std::make_shared<Pool>(options);
  protocol::Engine engine(options, pool);
  ProgressPoller progress;
  Threads threads;
  const auto thread_pool = std::make_shared<ThreadPool>(threads, "test-pool", 1, Duration());
  std::mutex mutex;
  const auto enter = [&](const std::function<void()>& event) {
    const std::lock_guard lock(mutex);
    engine.set_time(Clock::now());
    event();
  };
  Network network(
      options, pool, engine.regions(), engine, progress, threads, thread_pool, enter,
      [](LogLevel, const std::string&) {}, nullptr, [] {});
  protocol::State& state = engine.state();
  state.outbox = &network;
  protocol::PeerUse use;
  const protocol::Peer& peer = state.peers.use(use, target.address(), 0, Clock::now());
  network.dial(target.address());
  while (peer.session == nullptr) {
    for (const std::uint64_t id : progress.poller().wait(network.next_deadline()))
      enter([&] { network.on_ready(id, Clock::now()); });
    enter([&] { network.tick(Clock::now()); });
  }
  threads.join(kNever);
  const Time opened = peer.session->heard;

  // The target's first heartbeat, read by a turn that began a minute earlier.
  const auto ready = progress.poller().wait(kNever);
  engine.set_time(Clock::now() - std::chrono::minutes(1));
  for (const std::uint64_t id : ready) network.on_ready(id, Clock::now());
  ASSERT_NE(peer.session->heard, opened);

  engine.set_time(Clock::now());
  const Time permit = protocol::from_wire(protocol::writes::renew(state, *peer.session));
  EXPECT_LE(permit, Clock::now() + protocol::writes::kPermit);
}

}  // namespace
}  // namespace towline
