// A real network, whose turns the test takes.
#include "node/network.h"

#include <mutex>

#include "base/options.h"
#include "support.h"
#include "towline/node.h"

namespace towline {
namespace {

TEST(Network, ATurnThatStallsDoesNotStretchThePermit) {
  const Node target({.pool = 0, .peer_timeout = Seconds(60)});
  const Options options = resolved({.pool = 0, .peer_timeout = Seconds(5)});
  protocol::Engine engine(options);
  Vigil vigil;
  Threads threads;
  Copiers copiers{threads, 1};
  std::mutex mutex;
  const auto enter = [&](const std::function<void()>& event) {
    const std::lock_guard lock(mutex);
    engine.set_time(Clock::now());
    event();
  };
  const RegionTable regions;
  Network network(
      options, std::make_shared<Pool>(Options{.pool = 0}), regions, engine, vigil, threads, copiers, enter,
      [](LogLevel, const std::string&) {}, nullptr);
  const auto write = [&] {
    enter([&] {
      engine.write(engine.new_id(), std::make_shared<Layout>(), {target.address(), std::chrono::hours(1)});
    });
  };
  write();
  network.dial(target.address());
  threads.join(Clock::now() + std::chrono::minutes(1));

  // The target's first heartbeat, read by a turn that began a minute earlier.
  const auto ready = vigil.poller().wait(kNever);
  engine.set_time(Clock::now() - std::chrono::minutes(1));
  for (const std::uint64_t id : ready) network.on_ready(id, Clock::now());
  write();

  std::vector<Time> permits;
  while (const auto action = engine.next_action()) {
    if (const auto* sent = std::get_if<protocol::SendWrite>(&*action))
      permits.push_back(protocol::from_wire(sent->write.permit));
  }
  ASSERT_EQ(permits.size(), 2U);
  EXPECT_LE(permits.back(), Clock::now() + protocol::Writes::kPermit);
}

}  // namespace
}  // namespace towline
