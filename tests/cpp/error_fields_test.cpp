// What a program can read from an error without looking at its message.
#include <netinet/in.h>
#include <sys/socket.h>

#include "node_fixture.h"

namespace towline {
namespace {

using Fields = std::tuple<std::string_view, std::string_view, std::string>;

Fields fields(Code code, Reason reason, const std::string& peer = {}) {
  return {name(code), name(reason), peer};
}

Fields fields_of(const Outcome& outcome) {
  return outcome ? fields(outcome->code(), outcome->reason(), outcome->peer()) : Fields();
}

testing::AssertionResult has_hint(const Outcome& outcome, std::string_view words) {
  if (!outcome || outcome->hint().find(words) == std::string::npos)
    return testing::AssertionFailure() << "the hint is: " << (outcome ? outcome->hint() : "");
  return is_error(outcome, outcome->code(), outcome->hint());
}

TEST_P(Nodes, TheErrorOfAGetNamesItsReasonAndItsSource) {
  const std::string& peer = source.address();
  const auto get = [&](const GetOptions& options) { return reader.get_async(peer, "key", options); };
  EXPECT_EQ(fields_of(end_of(get({.timeout = {}}))), fields(Code::kNotFound, Reason::kKeyNotOffered, peer));
  EXPECT_EQ(fields_of(end_of(get({.timeout = Seconds(0.01)}))),
            fields(Code::kTimeout, Reason::kKeyNotOffered, peer));
  const Op cancelled = get({});
  cancelled.cancel();
  EXPECT_EQ(fields_of(end_of(cancelled)), fields(Code::kCancelled, Reason::kByCaller, peer));

  std::vector<char> sent(8);
  std::vector<char> longer(9);
  const Op put = source.put("key", {{view_of(sent)}});
  EXPECT_EQ(fields_of(end_of(get({.out = {{view_of(longer)}}}))),
            fields(Code::kInvalidArgument, Reason::kMismatch, peer));
  put.cancel();

  const Op orphan = get({});
  ASSERT_TRUE(becomes_true([&] { return source.stats().waiting_readers == 1; }));
  source.close();
  EXPECT_EQ(fields_of(end_of(orphan)), fields(Code::kPeerLost, Reason::kPeerClosed, peer));
}

TEST_P(Nodes, AnErrorThatConcernsNoPeerNamesNone) {
  const Op replaced = source.put("key", {});
  const Op expired = source.put("key", {}, {.ttl = {}});
  EXPECT_EQ(fields_of(end_of(replaced)), fields(Code::kExpired, Reason::kReplaced));
  EXPECT_EQ(fields_of(end_of(expired)), fields(Code::kExpired, Reason::kTtlPassed));
  EXPECT_EQ(fields_of(end_of(source.take_async("key", {.timeout = {}}))),
            fields(Code::kNotFound, Reason::kNoDelivery));
  source.close();
  EXPECT_EQ(fields_of(attempt([&] { source.put("key", {}); })),
            fields(Code::kUnavailable, Reason::kNodeClosed));
}

TEST_P(Nodes, ARanksReasonAndHintReachTheSender) {
  Options small = options();
  small.pool = kMiB;
  const Node rank(small);
  std::vector<char> sent(2 * kMiB);
  const Op push = source.push({reader.address(), rank.address()}, "key", {{view_of(sent)}});
  const Fields expected = fields(Code::kPoolFull, Reason::kTooLarge, rank.address());
  EXPECT_EQ(fields_of(end_of(push)), expected);
  EXPECT_TRUE(has_hint(end_of(push), "raise pool"));
  for (const RankResult& result : push.ranks())
    EXPECT_EQ(fields_of(result.error) == expected, result.address == rank.address());
}

TEST_P(Nodes, ATakeNamesTheSenderThatGaveUp) {
  Options small = options();
  small.pool = kMiB;
  Node rank(small);
  const Tensor in_the_way = rank.empty({kMiB / 2}, {});
  std::vector<char> sent(kMiB);
  const Op take = rank.take_async("key");
  source.push({rank.address()}, "key", {{view_of(sent)}});
  ASSERT_TRUE(becomes_true([&] { return rank.status("key") == DeliveryState::kWaiting; }));
  source.close(Seconds(0));
  EXPECT_EQ(fields_of(end_of(take)), fields(Code::kCancelled, Reason::kByPeer, source.address()));
}

TEST_P(Nodes, AWriteToMemoryThatIsNotExposedSaysSo) {
  const std::vector<char> memory(8);
  const std::array address{start_of(memory)};
  const std::array<std::uint64_t, 1> length{8};
  const auto write = [&] { reader.raw().write(source.address(), {address, address, length}).result(); };
  expose_all(reader, memory);
  EXPECT_EQ(fields_of(attempt(write)),
            fields(Code::kInvalidArgument, Reason::kNotRegistered, source.address()));
}

TEST(ErrorFields, AFailedDialNamesItsCause) {
  Node node({.pool = 0, .token = "the token of this node"});
  const Node other({.pool = 0, .token = "the token of another node"});
  const Outcome refused = end_of(node.get_async(other.address(), "key"));
  EXPECT_EQ(fields_of(refused), fields(Code::kRefused, Reason::kToken, other.address()));
  EXPECT_TRUE(has_hint(refused, "same token"));

  // A port that is bound, so that nobody else can listen there.
  const Fd unused(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in port{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  socklen_t size = sizeof port;
  ASSERT_EQ(bind(unused.get(), reinterpret_cast<sockaddr*>(&port), size), 0);
  ASSERT_EQ(getsockname(unused.get(), reinterpret_cast<sockaddr*>(&port), &size), 0);
  const std::string absent = cat("127.0.0.1:", ntohs(port.sin_port));
  EXPECT_EQ(fields_of(end_of(node.get_async(absent, "key", {.timeout = {}}))),
            fields(Code::kTimeout, Reason::kNobodyListens, absent));
}

}  // namespace
}  // namespace towline
