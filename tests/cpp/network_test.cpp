// A real network under an engine whose turns the test takes.
#include "node/network.h"

#include <mutex>

#include "base/crypto.h"
#include "base/options.h"
#include "node/connection.h"
#include "support.h"
#include "towline/node.h"
#include "transport/frame_io.h"

namespace towline {
namespace {

TEST(Network, ATurnThatStallsDoesNotStretchThePermit) {
  const Node target({.pool = 0, .peer_timeout = Seconds(60)});
  const Options options = resolved({.pool = 0, .peer_timeout = Seconds(5)});
  protocol::Engine engine(options);
  const Poller poller;
  Threads threads;
  std::mutex mutex;
  const auto enter = [&](const std::function<void()>& event) {
    const std::lock_guard lock(mutex);
    engine.set_time(Clock::now());
    event();
  };
  const Anchors anchors;
  Network network(options, std::make_shared<Pool>(Options{.pool = 0}), anchors, engine, poller, threads,
                  enter, nullptr);
  const auto write = [&] {
    enter([&] {
      engine.write(engine.new_id(), std::make_shared<Layout>(), {target.address(), std::chrono::hours(1)});
    });
  };
  write();
  network.dial(target.address());
  threads.join(Clock::now() + std::chrono::minutes(1));

  // The target's first heartbeat, read by a turn that began a minute earlier.
  const auto ready = poller.wait(kNever);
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

TEST(Connection, SaysWhyItsFilesCannotBeSent) {
  const Endpoint endpoint = Endpoint::local("", wire::socket_name(random_id()));
  const Socket listener = Socket::listen(endpoint);
  const Signal stop;
  const Socket peer = Socket::connect(endpoint, {stop});
  Connection connection(listener.accept(), wire::kMaxFrame);
  connection.attach({-1});
  connection.queue(wire::Welcome{});
  while (connection.backlog() > 0) connection.flush();
  EXPECT_TRUE(fails_with(Code::kUnavailable, "cannot pass its shared memory", [&] {
    expect<wire::Welcome>(receive_frame(peer, {stop, Clock::now() + std::chrono::seconds(10)}));
  }));
}

}  // namespace
}  // namespace towline
