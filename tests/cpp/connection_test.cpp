// Frames over streams and queues, whose turns the test takes.
#include "net/connection.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "support.h"

namespace towline {
namespace {

std::string await_frame(net::Connection& connection) {
  while (true) {
    if (const auto frame = connection.receive_frame()) return std::string(*frame);
    await_input(connection.stream().fd());
  }
}

// Flushes on a thread on which the kernel has no buffers.
void flush_without_buffers(net::Connection& connection) {
  std::thread([&] {
    std::array<sock_filter, 4> steps{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendmsg, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOBUFS),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog program{steps.size(), steps.data()};
    ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    connection.flush();
  }).join();
}

TEST(Connection, NoFrameFollowsThoseThatAFailedSendHasLost) {
  for (const bool encrypted : {false, true}) {
    StreamPair ends(encrypted);
    net::Connection sender(std::move(ends.near), wire::kMaxFrame);
    net::Connection receiver(std::move(ends.far), wire::kMaxFrame);
    for (const std::uint64_t beat : {1, 2, 3}) {
      sender.queue(wire::Heartbeat{beat});
      beat == 2 ? flush_without_buffers(sender) : sender.flush();
    }
    EXPECT_EQ(net::expect<wire::Heartbeat>(await_frame(receiver)).clock, 1U);
    ASSERT_TRUE(fails_with(Code::kPeerLost, "closed", [&] { await_frame(receiver); }));
    EXPECT_TRUE(fails_with(Code::kPeerLost, "No buffer space", [&] { await_frame(sender); }));
    EXPECT_FALSE(sender.needs_a_writable_socket());
  }
}

TEST(Connection, SaysWhyItsFilesCannotBeSent) {
  SocketPair ends(true);
  net::Connection connection(net::Stream(std::move(ends.near)), wire::kMaxFrame);
  net::Connection peer(net::Stream(std::move(ends.far)), wire::kMaxFrame);
  connection.attach({-1});
  connection.queue(wire::Welcome{});
  connection.flush();
  EXPECT_TRUE(fails_with(Code::kUnavailable, "cannot pass its shared memory",
                         [&] { net::expect<wire::Welcome>(await_frame(peer)); }));
}

TEST(Connection, WhatIsHeldBackLeavesWithAPushOrAtTheEnd) {
  StreamPair ends(false);
  net::Connection peer(std::move(ends.far), wire::kMaxFrame);
  {
    net::Connection connection(std::move(ends.near), wire::kMaxFrame);
    connection.queue(wire::Heartbeat{1});
    connection.flush(true);
    connection.stream().socket().push();
    EXPECT_EQ(net::expect<wire::Heartbeat>(await_frame(peer)).clock, 1U);
    connection.queue(wire::Heartbeat{2});
    connection.flush(true);
    EXPECT_EQ(connection.backlog(), 0U);
  }
  EXPECT_EQ(net::expect<wire::Heartbeat>(await_frame(peer)).clock, 2U);
}

TEST(Connection, ReadingOneFrameLeavesWhatFollowsInTheStream) {
  StreamPair ends(true);
  net::Connection sender(std::move(ends.near), wire::kMaxFrame);
  net::Connection receiver(std::move(ends.far), wire::kMaxFrame);
  sender.queue(wire::Heartbeat{1});
  sender.outbox() += "raw";
  sender.flush();
  await_frame(receiver);
  EXPECT_TRUE(receiver.stream().has_input());
  std::array<char, 8> bytes{};
  iovec piece{bytes.data(), bytes.size()};
  EXPECT_EQ(std::string_view(bytes.data(), receiver.stream().receive_some({&piece, 1})), "raw");
}

std::string letters(std::size_t size, std::size_t seed = 0) {
  const std::vector<char> bytes = pattern(size, seed);
  return {bytes.begin(), bytes.end()};
}

constexpr std::size_t kMoreThanARing = 300 * kKiB;

// Memory that can pass for a peer's queue, in which each count is impossible.
std::shared_ptr<SharedMemory> damaged_queue() {
  auto memory =
      SharedMemory::create("damaged", SharedMemory::open(Fd(::dup(net::ShmQueue().file())))->size());
  std::fill_n(memory->data(), memory->size(), 0x7f);
  return memory;
}

net::ShmQueue::Moved drain(net::ShmQueue& queue, std::string& received) {
  std::string room(net::ShmQueue::kCapacity, '\0');
  const net::ShmQueue::Moved moved = queue.receive(room.data());
  received.append(room, 0, moved.bytes);
  return moved;
}

class ShmQueues : public testing::Test {
 protected:
  ShmQueues() {
    writer.join(Fd(::dup(reader.file())));
    reader.join(Fd(::dup(writer.file())));
  }

  net::ShmQueue writer;
  net::ShmQueue reader;
  std::string received;
};

TEST_F(ShmQueues, BytesKeepTheirOrderAroundTheRing) {
  const std::string sent = letters(4 * kMoreThanARing);
  Dice dice(4);
  for (std::size_t at = 0; received.size() < sent.size();) {
    at += writer.send(std::string_view(sent).substr(at, dice.below(50'000))).bytes;
    ASSERT_EQ(reader.has_input(), at > received.size());
    if (dice.below(4) == 0) drain(reader, received);
  }
  EXPECT_TRUE(received == sent);
  EXPECT_FALSE(writer.has_input());
}

TEST_F(ShmQueues, OnlyAReaderThatDoesNotAttendIsWoken) {
  EXPECT_TRUE(writer.send("a").must_wake_peer);
  reader.set_attended(true);
  EXPECT_FALSE(writer.send("b").must_wake_peer);
  reader.set_attended(false);
  EXPECT_TRUE(writer.send("c").must_wake_peer);
}

TEST_F(ShmQueues, OnlyAWriterThatLacksRoomIsWoken) {
  const std::size_t capacity = writer.send(letters(kMoreThanARing)).bytes;
  ASSERT_LT(capacity, kMoreThanARing);
  EXPECT_EQ(writer.send("a").bytes, 0U);
  EXPECT_TRUE(drain(reader, received).must_wake_peer);
  EXPECT_EQ(writer.send(letters(capacity)).bytes, capacity);
  EXPECT_FALSE(drain(reader, received).must_wake_peer);
  EXPECT_TRUE(received == letters(capacity) + letters(capacity));
}

TEST(ShmQueue, RefusesImpossibleCountsAndAnotherSize) {
  net::ShmQueue queue;
  EXPECT_TRUE(fails_with(Code::kUnavailable, "another size",
                         [&] { queue.join(Fd(::dup(SharedMemory::create("short", 1)->file()))); }));
  queue.join(Fd(::dup(damaged_queue()->file())));
  std::string received;
  EXPECT_TRUE(fails_with(Code::kRefused, "damaged", [&] { drain(queue, received); }));
  EXPECT_TRUE(fails_with(Code::kRefused, "damaged", [&] { queue.send("a"); }));
  EXPECT_EQ(received, "");
}

// One end of a session. Like a control thread that sleeps, it acts only when its socket is ready, so a
// wake-up that is lost leaves frames behind.
struct End {
  explicit End(net::Stream stream) : connection(std::move(stream), wire::kMaxFrame) {}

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
    pollfd watched{connection.stream().fd(), static_cast<short>(events), 0};
    if (::poll(&watched, 1, 0) <= 0) return false;
    connection.receive();
    while (const auto frame = connection.next_frame()) {
      const wire::Message message = wire::decode(*frame);
      if (const auto* step = std::get_if<wire::UseQueue>(&message)) {
        connection.on_use_queue(*step);
      } else if (const auto* words = std::get_if<wire::Proof>(&message)) {
        heard.push_back(words->mac);
      } else {
        for (const Fd& file : connection.take_files()) file_sizes.push_back(SharedMemory::open(file)->size());
      }
    }
    connection.flush();
    return true;
  }

  net::Connection connection;
  std::vector<std::string> said;
  std::vector<std::string> heard;
  std::vector<std::uint64_t> file_sizes;
};

struct Ends {
  explicit Ends(SocketPair sockets = SocketPair(true))
      : dialer(net::Stream(std::move(sockets.near))), acceptor(net::Stream(std::move(sockets.far))) {}
  explicit Ends(StreamPair streams) : dialer(std::move(streams.near)), acceptor(std::move(streams.far)) {}

  /// True if each end then has heard all that the other has said.
  bool settle() {
    while (dialer.take_turn() || acceptor.take_turn()) {
    }
    return dialer.heard == acceptor.said && acceptor.heard == dialer.said;
  }

  bool has_moved() const { return dialer.connection.shm_queue() && acceptor.connection.shm_queue(); }

  bool move() {
    dialer.connection.offer_queue();
    return settle() && has_moved();
  }

  End dialer;
  End acceptor;
};

TEST(Connection, WithTlsNoFrameWaitsWhereEpollCannotSeeIt) {
  Ends ends{StreamPair(true)};
  Dice dice(2);
  for (int round = 0; round < 40; ++round) {
    for (std::uint64_t frames = dice.below(9); frames > 0; --frames)
      ends.dialer.say(dice.below(std::uint64_t{1} << dice.below(21)));
    // The kernel may take a moment to pass the last bytes on.
    for (int waits = 0; !ends.settle(); ++waits) {
      ASSERT_LT(waits, 200);
      await_ready(ends.acceptor.connection.stream().fd(), false, kNever, {});
    }
  }
}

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
      if (step == offers_at) ends.dialer.connection.offer_queue();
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
  ends.dialer.connection.offer_queue();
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

TEST(Connection, LastWordsInAQueueComeBeforeTheEnd) {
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
    ends.dialer.connection.queue(wire::UseQueue{});
    ends.dialer.say(10);
    EXPECT_TRUE(ends.settle());
    ends.acceptor.say(10);
    EXPECT_TRUE(ends.settle());
    EXPECT_FALSE(ends.dialer.connection.shm_queue() || ends.acceptor.connection.shm_queue());
  }
}

TEST(Connection, AStepOfTheMoveOutOfTurnIsRefused) {
  const auto refuses = [](End& end, bool from_now_on) {
    return fails_with(Code::kRefused, "out of turn", [&] { end.connection.on_use_queue({from_now_on}); });
  };
  Ends over_tcp{SocketPair(false)};
  EXPECT_TRUE(refuses(over_tcp.acceptor, false));
  EXPECT_TRUE(refuses(over_tcp.acceptor, true));

  Ends ends;
  EXPECT_TRUE(refuses(ends.acceptor, true));
  ends.dialer.connection.offer_queue();
  EXPECT_TRUE(refuses(ends.dialer, true));
  ends.acceptor.take_turn();
  EXPECT_TRUE(refuses(ends.acceptor, false));
  ASSERT_TRUE(ends.settle() && ends.has_moved());
  EXPECT_TRUE(refuses(ends.acceptor, false));
  EXPECT_TRUE(refuses(ends.acceptor, true));
}

TEST(Connection, ADamagedQueueEndsIt) {
  const auto memory = damaged_queue();
  Ends ends;
  ends.dialer.connection.offer_queue();
  ends.acceptor.connection.attach({memory->file()});
  ends.acceptor.connection.queue(wire::UseQueue{});
  ends.acceptor.connection.flush();
  ends.dialer.take_turn();
  ends.dialer.say(10);
  EXPECT_TRUE(fails_with(Code::kRefused, "damaged", [&] { ends.dialer.take_turn(); }));
}

}  // namespace
}  // namespace towline
