// A connector and an acceptor, whose turns the test takes.
#include "net/connector.h"

#include <filesystem>

#include "net/acceptor.h"
#include "support.h"

namespace towline {
namespace {

class Connecting : public testing::Test {
 protected:
  std::uint64_t connect(net::Connector::Target target) {
    return connector.connect(std::move(target), {.ticket = 5},
                             [this](const Outcome& error, net::Connected&& made) {
                               outcomes.push_back(error);
                               connected.push_back(std::move(made));
                             });
  }

  void take_turns_until(std::size_t count) {
    while (outcomes.size() < count) {
      const std::size_t before = outcomes.size();
      connector.on_ready(Clock::now());
      most_in_a_turn = std::max(most_in_a_turn, outcomes.size() - before);
      connector.tick(Clock::now());
      std::vector<net::Accepted> guests = acceptor.on_ready(Clock::now());
      most_in_a_turn = std::max(most_in_a_turn, guests.size());
      for (net::Accepted& guest : guests) {
        net::send_now(guest.stream, wire::Welcome{guest.hello.ticket});
        accepted.push_back(std::move(guest));
      }
    }
  }

  static std::ptrdiff_t threads() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  }

  const Options options{.token = "a token", .peer_timeout = Seconds(60)};
  const std::uint64_t incarnation = random_id();
  net::Acceptor acceptor{options, incarnation, [](const std::string&) {}};
  const Address address = Address::of_peer(acceptor.address());
  net::Connector connector{options};
  std::vector<Outcome> outcomes;
  std::vector<net::Connected> connected;
  std::vector<net::Accepted> accepted;
  std::size_t most_in_a_turn = 0;
};

TEST_F(Connecting, ManyAtOnceTakeNoThreadAndOnlyAFewStepsInEachTurn) {
  const std::ptrdiff_t before = threads();
  for (int dial = 0; dial < 100; ++dial) connect(address);
  for (int turn = 0; turn < 100; ++turn) connector.tick(Clock::now());
  EXPECT_LE(threads(), before);
  take_turns_until(100);
  EXPECT_LE(most_in_a_turn, net::kHandshakeStepsPerTurn);
  for (const net::Connected& one : connected) {
    EXPECT_TRUE(one.stream.is_encrypted());
    EXPECT_EQ(std::pair(one.incarnation, one.welcome.ticket), std::pair(incarnation, std::uint64_t{5}));
  }
  EXPECT_EQ(connector.next_deadline(), kNever);
}

TEST_F(Connecting, DialsOfOneNameKeepTheirOwnPorts) {
  connect(Address{"localhost", address.port});
  take_turns_until(1);
  EXPECT_FALSE(outcomes[0]);
  const Socket deaf = Socket::open(SocketAddress::resolve(address).front());
  const SocketAddress any = SocketAddress::resolve({address.host}).front();
  ASSERT_EQ(::bind(deaf.fd(), any.get(), any.length), 0);
  connect(Address{"localhost", SocketAddress::near_end(deaf.fd()).address().port});
  connect(Address{"localhost", address.port});
  take_turns_until(3);
  EXPECT_TRUE(is_error(outcomes[1], Code::kUnavailable));
  EXPECT_FALSE(outcomes[2]);
}

// The spellings of a name count as different names, and need no DNS.
TEST_F(Connecting, MoreNamesThanThreadsAllGetTheirTurn) {
  constexpr unsigned kNames = 64;
  for (unsigned capitals = 0; capitals < kNames; ++capitals) {
    std::string host = "localhost";
    for (unsigned at = 0; at < host.size(); ++at) {
      if ((capitals >> at & 1U) != 0) host[at] = std::toupper(host[at], std::locale::classic());
    }
    connect(Address{host, address.port});
  }
  take_turns_until(kNames);
  EXPECT_EQ(accepted.size(), kNames);
}

TEST_F(Connecting, AUnixSocketIsPlainAndMustBeThatNodes) {
  connect(net::Connector::Neighbour{incarnation});
  take_turns_until(1);
  EXPECT_TRUE(connected[0].stream.is_local() && !connected[0].stream.is_encrypted());
  connect(net::Connector::Neighbour{incarnation + 1});
  take_turns_until(2);
  EXPECT_TRUE(is_error(outcomes[1], Code::kUnavailable, "out of reach"));
}

TEST_F(Connecting, OneThatIsCancelledIsNeverReported) {
  for (int turns = 0; turns < 3; ++turns) {
    const std::uint64_t id = connect(address);
    for (int turn = 0; turn < turns; ++turn) connector.tick(Clock::now());
    connector.cancel(id);
    connector.cancel(id);
  }
  EXPECT_EQ(connector.next_deadline(), kNever);
  connect(address);
  take_turns_until(1);
  EXPECT_EQ(accepted.size(), 1U);
}

TEST_F(Connecting, APeerThatSaysNothingHoldsUpNoOtherAndEndsAtItsDeadline) {
  const Socket silent = Socket::listen(SocketAddress::resolve({address.host}).front());
  connect(SocketAddress::near_end(silent.fd()));
  connect(address);
  take_turns_until(1);
  EXPECT_FALSE(outcomes[0]);
  connector.tick(connector.next_deadline());
  ASSERT_TRUE(is_error(outcomes.at(1), Code::kTimeout, "does not answer"));
  EXPECT_EQ(outcomes[1].value().reason(), Reason::kNoAnswer);
}

}  // namespace
}  // namespace towline
