// A real network, its connections and their mailboxes, whose turns the test takes.
#include "node/network.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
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

TEST(Connection, SaysWhyItsFilesCannotBeSent) {
  const SocketAddress endpoint = SocketAddress::local("", wire::socket_name(random_id()));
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

TEST(Connection, WhatIsHeldBackLeavesWithAPushOrAtTheEnd) {
  SocketPair ends(false);
  const Signal stop;
  const auto next_request = [&] {
    return expect<wire::Release>(receive_frame(ends.far, {stop, Clock::now() + std::chrono::minutes(1)}))
        .request;
  };
  {
    Connection connection(std::move(ends.near), wire::kMaxFrame);
    connection.queue(wire::Release{1, true});
    connection.flush(true);
    connection.socket().push();
    EXPECT_EQ(next_request(), 1U);
    connection.queue(wire::Release{2, true});
    connection.flush(true);
    EXPECT_EQ(connection.backlog(), 0U);
  }
  EXPECT_EQ(next_request(), 2U);
}

std::string letters(std::size_t size, std::size_t seed = 0) {
  const std::vector<char> bytes = pattern(size, seed);
  return {bytes.begin(), bytes.end()};
}

constexpr std::size_t kMoreThanARing = 300 * kKiB;

// Memory that can pass for a peer's mailbox, in which each count is impossible.
std::shared_ptr<SharedMemory> damaged_mailbox() {
  auto memory = SharedMemory::create("damaged", SharedMemory::open(Fd(::dup(Mailbox().file())))->size());
  std::fill_n(memory->data(), memory->size(), 0x7f);
  return memory;
}

class Mailboxes : public testing::Test {
 protected:
  Mailboxes() {
    writer.join(Fd(::dup(reader.file())));
    reader.join(Fd(::dup(writer.file())));
  }

  Mailbox writer;
  Mailbox reader;
  std::string received;
};

TEST_F(Mailboxes, BytesKeepTheirOrderAroundTheRing) {
  const std::string sent = letters(4 * kMoreThanARing);
  Dice dice(4);
  for (std::size_t at = 0; received.size() < sent.size();) {
    at += writer.send(std::string_view(sent).substr(at, dice.below(50'000))).bytes;
    ASSERT_EQ(reader.has_input(), at > received.size());
    if (dice.below(4) == 0) reader.receive(received);
  }
  EXPECT_TRUE(received == sent);
  EXPECT_FALSE(writer.has_input());
}

TEST_F(Mailboxes, OnlyAReaderThatDoesNotAttendIsWoken) {
  EXPECT_TRUE(writer.send("a").must_wake_peer);
  reader.set_attended(true);
  EXPECT_FALSE(writer.send("b").must_wake_peer);
  reader.set_attended(false);
  EXPECT_TRUE(writer.send("c").must_wake_peer);
}

TEST_F(Mailboxes, OnlyAWriterThatLacksRoomIsWoken) {
  const std::size_t capacity = writer.send(letters(kMoreThanARing)).bytes;
  ASSERT_LT(capacity, kMoreThanARing);
  EXPECT_EQ(writer.send("a").bytes, 0U);
  EXPECT_TRUE(reader.receive(received).must_wake_peer);
  EXPECT_EQ(writer.send(letters(capacity)).bytes, capacity);
  EXPECT_FALSE(reader.receive(received).must_wake_peer);
  EXPECT_TRUE(received == letters(capacity) + letters(capacity));
}

TEST(Mailbox, RefusesImpossibleCountsAndAnotherSize) {
  Mailbox mailbox;
  EXPECT_TRUE(fails_with(Code::kUnavailable, "another size",
                         [&] { mailbox.join(Fd(::dup(SharedMemory::create("short", 1)->file()))); }));
  mailbox.join(Fd(::dup(damaged_mailbox()->file())));
  std::string received;
  EXPECT_TRUE(fails_with(Code::kRefused, "damaged", [&] { mailbox.receive(received); }));
  EXPECT_TRUE(fails_with(Code::kRefused, "damaged", [&] { mailbox.send("a"); }));
  EXPECT_EQ(received, "");
}

// One end of a session. Like a control thread that sleeps, it acts only when its socket is ready, so a
// wake-up that is lost leaves frames behind.
struct End {
  explicit End(Socket socket) : connection(std::move(socket), wire::kMaxFrame) {}

  void say(std::size_t size) {
    connection.queue(wire::Proof{said.emplace_back(letters(size, said.size()))});
    connection.flush();
  }

  void introduce(const SharedMemory& memory) {
    connection.attach({memory.file()});
    connection.queue(wire::Introduce{});
    connection.flush();
  }

  /// False if there was nothing to do.
  bool take_turn() {
    const int events = POLLIN | (connection.needs_a_writable_socket() ? POLLOUT : 0);
    pollfd watched{connection.socket().fd(), static_cast<short>(events), 0};
    if (::poll(&watched, 1, 0) <= 0) return false;
    connection.receive();
    while (const auto frame = connection.next_frame()) {
      const wire::Message message = wire::decode(*frame);
      if (const auto* step = std::get_if<wire::UseMailbox>(&message)) {
        connection.on_mailbox(*step);
      } else if (const auto* words = std::get_if<wire::Proof>(&message)) {
        heard.push_back(words->mac);
      } else {
        for (const Fd& file : connection.take_files()) file_sizes.push_back(SharedMemory::open(file)->size());
      }
    }
    connection.flush();
    return true;
  }

  Connection connection;
  std::vector<std::string> said;
  std::vector<std::string> heard;
  std::vector<std::uint64_t> file_sizes;
};

struct Ends {
  explicit Ends(SocketPair sockets = SocketPair(true))
      : dialer(std::move(sockets.near)), acceptor(std::move(sockets.far)) {}

  /// True if each end then has heard all that the other has said.
  bool settle() {
    while (dialer.take_turn() || acceptor.take_turn()) {
    }
    return dialer.heard == acceptor.said && acceptor.heard == dialer.said;
  }

  bool has_moved() const { return dialer.connection.mailbox() && acceptor.connection.mailbox(); }

  bool move() {
    dialer.connection.offer_mailbox();
    return settle() && has_moved();
  }

  End dialer;
  End acceptor;
};

// An end whose socket is behind declines the move.
TEST(Connection, FramesAndFilesKeepTheirOrderWheneverItMoves) {
  const auto memory = SharedMemory::create("introduced", 8 * kKiB);
  int moves = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Ends ends;
    const std::uint64_t offers_at = dice.below(5);
    const std::uint64_t introduces_at = dice.below(30);
    for (std::uint64_t step = 0; step < 30; ++step) {
      if (step == offers_at) ends.dialer.connection.offer_mailbox();
      if (step == introduces_at) ends.dialer.introduce(*memory);
      End& end = dice.below(2) == 0 ? ends.dialer : ends.acceptor;
      if (dice.below(3) == 0) end.say(dice.below(8) == 0 ? kMoreThanARing : dice.below(100));
      if (dice.below(3) != 0) end.take_turn();
    }
    ASSERT_TRUE(ends.settle());
    ASSERT_EQ(ends.acceptor.file_sizes, std::vector{memory->size()});
    moves += ends.has_moved() ? 1 : 0;
  }
  EXPECT_GT(moves, 20);
}

TEST(Connection, TheRingMayFillBeforeThePeerHasMoved) {
  Ends ends;
  ends.dialer.connection.offer_mailbox();
  ends.acceptor.take_turn();
  ends.dialer.take_turn();
  ends.dialer.say(kMoreThanARing);
  EXPECT_TRUE(ends.settle());
  EXPECT_TRUE(ends.has_moved());
}

TEST(Connection, AfterTheMoveItCarriesLargeFramesBothWaysAndFiles) {
  const auto memory = SharedMemory::create("introduced", 8 * kKiB);
  Ends ends;
  ASSERT_TRUE(ends.move());
  ends.dialer.say(kMoreThanARing);
  ends.acceptor.say(kMoreThanARing);
  ends.dialer.introduce(*memory);
  ends.dialer.say(1);
  EXPECT_TRUE(ends.settle());
  EXPECT_EQ(ends.acceptor.file_sizes, std::vector{memory->size()});
}

TEST(Connection, LastWordsInAMailboxComeBeforeTheEnd) {
  Ends ends;
  ASSERT_TRUE(ends.move());
  ends.dialer.say(10);
  const std::vector<std::string> said = End(std::move(ends.dialer)).said;
  EXPECT_TRUE(fails_with(Code::kPeerLost, "closed", [&] {
    while (ends.acceptor.take_turn()) {
    }
  }));
  EXPECT_EQ(ends.acceptor.heard, said);
}

TEST(Connection, AnOfferThatCannotBeTakenLeavesTheSocketInUse) {
  const auto too_short = SharedMemory::create("short", 1);
  for (const std::vector<int>& files : {std::vector<int>(), std::vector{too_short->file()}}) {
    Ends ends;
    ends.dialer.connection.attach(files);
    ends.dialer.connection.queue(wire::UseMailbox{});
    ends.dialer.say(10);
    EXPECT_TRUE(ends.settle());
    ends.acceptor.say(10);
    EXPECT_TRUE(ends.settle());
    EXPECT_FALSE(ends.dialer.connection.mailbox() || ends.acceptor.connection.mailbox());
  }
}

TEST(Connection, AStepOfTheMoveOutOfTurnIsRefused) {
  const auto refuses = [](End& end, bool from_now_on) {
    return fails_with(Code::kRefused, "out of turn", [&] { end.connection.on_mailbox({from_now_on}); });
  };
  Ends over_tcp{SocketPair(false)};
  EXPECT_TRUE(refuses(over_tcp.acceptor, false));
  EXPECT_TRUE(refuses(over_tcp.acceptor, true));

  Ends ends;
  EXPECT_TRUE(refuses(ends.acceptor, true));
  ends.dialer.connection.offer_mailbox();
  EXPECT_TRUE(refuses(ends.dialer, true));
  ends.acceptor.take_turn();
  EXPECT_TRUE(refuses(ends.acceptor, false));
  ASSERT_TRUE(ends.settle() && ends.has_moved());
  EXPECT_TRUE(refuses(ends.acceptor, false));
  EXPECT_TRUE(refuses(ends.acceptor, true));
}

TEST(Connection, ADamagedMailboxEndsIt) {
  const auto memory = damaged_mailbox();
  Ends ends;
  ends.dialer.connection.offer_mailbox();
  ends.acceptor.connection.attach({memory->file()});
  ends.acceptor.connection.queue(wire::UseMailbox{});
  ends.acceptor.connection.flush();
  ends.dialer.take_turn();
  ends.dialer.say(10);
  EXPECT_TRUE(fails_with(Code::kPeerLost, "closed", [&] { ends.dialer.take_turn(); }));
}

}  // namespace
}  // namespace towline
