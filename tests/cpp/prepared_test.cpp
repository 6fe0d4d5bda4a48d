// Lists of pieces that travel once, and transfers that name them by index.
#include "protocol/prepared.h"

#include <numeric>

#include "engine_fixture.h"
#include "node/runtime.h"
#include "node_fixture.h"

namespace towline {
namespace {

using Indices = std::vector<std::uint32_t>;

// Cuts memory into equal pages.
std::shared_ptr<const PreparedList> prepare_pages(const Node& node, const std::vector<char>& memory,
                                                  std::uint64_t page) {
  std::vector<std::uint64_t> addresses;
  for (std::uint64_t offset = 0; offset < memory.size(); offset += page)
    addresses.push_back(start_of(memory) + offset);
  return node.raw().prepare(addresses, std::vector(addresses.size(), page));
}

TEST_P(Nodes, ChosenPagesMoveBothWaysAndNoOthersDo) {
  constexpr std::uint64_t kPages = 600;
  constexpr std::uint64_t kPage = 4000;
  std::vector<char> near = pattern(kPages * kPage, 1);
  std::vector<char> far = pattern(kPages * kPage, 2);
  expose_all(reader, near);
  expose_all(source, far);
  const auto here = prepare_pages(reader, near, kPage);
  const auto there = prepare_pages(reader, far, kPage);
  std::mt19937 shuffler(1);  // NOLINT(bugprone-random-generator-seed)
  const auto some = [&](std::size_t count) {
    Indices indices(kPages);
    std::iota(indices.begin(), indices.end(), 0);
    std::ranges::shuffle(indices, shuffler);
    indices.resize(count);
    return indices;
  };
  for (const std::size_t count : {0, 1, 7, 400}) {
    for (const bool writes : {false, true}) {
      const Indices own = some(count);
      const Indices theirs = some(count);
      std::vector<char> expected = writes ? far : near;
      for (std::size_t at = 0; at < count; ++at) {
        std::copy_n(writes ? &near[own[at] * kPage] : &far[theirs[at] * kPage], kPage,
                    &expected[(writes ? theirs : own)[at] * kPage]);
      }
      EXPECT_FALSE(end_of(writes ? reader.raw().write(source.address(), {here, own}, {there, theirs})
                                 : reader.raw().read(source.address(), {here, own}, {there, theirs})));
      source.stats();  // Its lock shows ThreadSanitizer the order that a queue in shared memory has given.
      EXPECT_TRUE(expected == (writes ? far : near)) << count << (writes ? " written" : " read");
    }
  }
}

TEST_P(Nodes, BadIndicesAreRefusedAndMoveNothing) {
  std::vector<char> near(40);
  const std::vector<char> far = pattern(40);
  expose_all(reader, near);
  source.raw().expose(std::array{start_of(far)}, std::array<std::uint64_t, 1>{30});
  const auto here = prepare_pages(reader, near, 10);
  const auto there = prepare_pages(reader, far, 10);
  const auto read = [&](const Chosen& own, const Chosen& theirs) {
    return attempt([&] { reader.raw().read(source.address(), own, theirs).result(); });
  };
  const Indices two{0, 1};
  EXPECT_TRUE(is_error(read({here, Indices{0, 4}}, {there, two}), Code::kInvalidArgument, "index 4 is out"));
  EXPECT_TRUE(is_error(read({here, two}, {there, Indices{0, ~0U}}), Code::kInvalidArgument, "out of range"));
  EXPECT_TRUE(is_error(read({here, two}, {there, Indices{0}}), Code::kInvalidArgument, "differ"));
  EXPECT_TRUE(
      is_error(read({here, two}, {prepare_pages(reader, far, 20), two}), Code::kInvalidArgument, "differ"));
  EXPECT_TRUE(is_error(read({here, two}, {nullptr, two}), Code::kInvalidArgument, "not been prepared"));
  EXPECT_TRUE(is_error(read({here, Indices(kMaxPieces + 1)}, {there, two}), Code::kInvalidArgument, "limit"));
  EXPECT_TRUE(is_error(read({here, two}, {there, Indices{0, 3}}), Code::kInvalidArgument, "the peer"));
  EXPECT_EQ(near, std::vector<char>(40));
  EXPECT_FALSE(read({here, two}, {there, two})) << "a list may have pieces that are not exposed";
}

TEST_P(Nodes, APreparedListServesAPeerThatHasRestarted) {
  std::vector<char> near(20);
  const std::vector<char> far = pattern(20);
  expose_all(reader, near);
  const auto here = prepare_pages(reader, near, 10);
  const auto there = prepare_pages(reader, far, 10);
  Options same_address = options();
  for (const std::uint32_t page : {0, 1}) {
    Node peer(same_address);
    same_address.listen = peer.address();
    expose_all(peer, far);
    EXPECT_FALSE(end_of(reader.raw().read(peer.address(), {here, {&page, 1}}, {there, {&page, 1}})));
    peer.close();
    ASSERT_TRUE(becomes_true([&] { return !reader.raw().is_connected(peer.address()); }));
  }
  EXPECT_EQ(near, far);
}

TEST(PreparedLists, APeerForgetsOneWhenItsLastUserEnds) {
  std::vector<char> near(kMiB);
  const std::vector<char> far = pattern(kMiB);
  const Node node({.pool = 0, .peer_timeout = Seconds(60)});
  const auto peer = Runtime::open({.pool = 0, .peer_timeout = Seconds(60)});
  const auto lists_at_peer = [&] {
    return peer->with_state([](protocol::State& state) {
      return state.peers.session(state.peers.open_sessions().at(0))->lists.size();
    });
  };
  expose_all(node, near);
  peer->expose(inspect({{start_of(far), far.size()}}));
  const Indices first{0};
  const auto here = prepare_pages(node, near, kMiB);
  auto there = prepare_pages(node, far, kMiB);
  // This list is dropped before there is a session to send it in.
  EXPECT_FALSE(
      end_of(node.raw().read(peer->address(), {here, first}, {prepare_pages(node, far, kMiB), first})));
  EXPECT_TRUE(near == far);
  EXPECT_TRUE(becomes_true([&] { return lists_at_peer() == 0; }));
  EXPECT_FALSE(end_of(node.raw().read(peer->address(), {here, first}, {there, first})));
  EXPECT_EQ(lists_at_peer(), 1U);
  there.reset();
  EXPECT_TRUE(becomes_true([&] { return lists_at_peer() == 0; }));
  peer->close({}, {});
}

TEST(PreparedLists, MoreThanASessionKeepsStillMoveTheirBytes) {
  constexpr std::uint32_t kLists = protocol::prepared::kMaxLists + 3;
  std::vector<char> near(kLists);
  const std::vector<char> far = pattern(kLists);
  const Node node({.pool = 0, .peer_timeout = Seconds(60)});
  const Node peer({.pool = 0, .peer_timeout = Seconds(60)});
  expose_all(node, near);
  expose_all(peer, far);
  const auto here = prepare_pages(node, near, 1);
  std::vector<std::shared_ptr<const PreparedList>> lists;
  std::vector<Op> reads;
  for (std::uint32_t at = 0; at < kLists; ++at) {
    lists.push_back(node.raw().prepare(std::array{start_of(far) + at}, std::array<std::uint64_t, 1>{1}));
    reads.push_back(node.raw().read(peer.address(), {here, {&at, 1}}, {lists.back(), Indices{0}}));
  }
  for (const Op& read : reads) EXPECT_FALSE(end_of(read));
  EXPECT_TRUE(near == far);
}

}  // namespace

namespace protocol {
namespace {

class PreparedTest : public EngineTest {
 protected:
  PreparedTest() { node->expose(piece, true); }

  // How a transfer of the first piece of a list names that.
  wire::Pieces use_list(std::uint64_t id, std::size_t length = 2, SessionId session = kFirst) {
    const Indices first{0};
    const Chosen chosen{std::make_shared<PreparedList>(PreparedList{id, std::vector(length, piece)}), first};
    node->start(calls::transfer(Verb::kRead, "peer:1", chosen, chosen, {}));
    if (!node->is_open(session)) open("peer:1", {session});
    lists_sent += std::exchange(node->frames, {node->frames.back()}).size() - 1;
    return sent<wire::Read>().at(0).pieces;
  }

  void forget(std::uint64_t id) {
    node->turn([id](Engine& engine) { prepared::forget(engine.state(), id); });
  }

  std::vector<char> memory = pattern(8);
  const Range piece{start_of(memory), memory.size()};
  /// The frames that went ahead of those requests.
  std::size_t lists_sent = 0;
};

TEST_F(PreparedTest, AListIsSentOnceInEachSession) {
  for (int count = 0; count < 3; ++count) {
    const wire::Pieces pieces = use_list(5);
    EXPECT_EQ(std::tuple(pieces.ranges.size(), pieces.list, pieces.indices), std::tuple(0U, 5U, Indices{0}));
  }
  EXPECT_EQ(lists_sent, 1U);
  node->lose(kFirst, Error(Code::kPeerLost, "gone"));
  node->frames.clear();
  EXPECT_EQ(use_list(5, 2, kSecond).list, 5U);
  EXPECT_EQ(lists_sent, 2U);
}

TEST_F(PreparedTest, PastTheCapOnListsPiecesAreSpelledOutUntilOneIsForgotten) {
  for (std::uint64_t id = 1; id <= prepared::kMaxLists; ++id) ASSERT_EQ(use_list(id).list, id);
  const wire::Pieces spelled = use_list(9999);
  EXPECT_EQ(spelled.list, 0U);
  EXPECT_EQ(spelled.ranges.at(0).offset, piece.offset);
  forget(9999);
  forget(1);
  const auto told = sent<wire::Prepare>();
  ASSERT_EQ(told.size(), 1U);
  EXPECT_TRUE(told[0].list == 1 && told[0].pieces.empty());
  EXPECT_EQ(use_list(9999).list, 9999U);
}

TEST_F(PreparedTest, SoTheyArePastTheCapOnPieces) {
  for (std::uint64_t id = 1; id <= prepared::kMaxListedPieces / kMaxPieces; ++id)
    ASSERT_EQ(use_list(id, kMaxPieces).list, id);
  EXPECT_EQ(use_list(9999).list, 0U);
  forget(1);
  EXPECT_EQ(use_list(9999).list, 9999U);
}

TEST_F(PreparedTest, AListThatFoundNoMemoryIsSentAgain) {
  use_list(1);
  node->failing_frames = 1;
  const Indices first{0};
  const Chosen chosen{std::make_shared<PreparedList>(PreparedList{2, {piece}}), first};
  EXPECT_TRUE(is_error(outcome_of(node->start(calls::transfer(Verb::kWrite, "peer:1", chosen, chosen, {}))),
                       Code::kUnavailable));
  EXPECT_EQ(use_list(2).list, 2U);
  EXPECT_EQ(lists_sent, 2U);
}

TEST_F(PreparedTest, APeerCanNameOnlyWhatItsOwnSessionHasPrepared) {
  const auto refusal = [&](SessionId session, std::uint32_t index) {
    node->receive(session, wire::Read{1, {}, {.list = 5, .indices = {index}}});
    const auto denials = sent<wire::Deny>();
    return denials.empty() ? std::nullopt : denials[0].why;
  };
  node->accept(kFirst, 5s);
  node->accept(kSecond, 5s);
  node->receive(kFirst, wire::Prepare{5, {piece}});
  EXPECT_FALSE(refusal(kFirst, 0));
  EXPECT_EQ(sent<wire::Grant>().at(0).payload.bytes, std::string_view(memory.data(), memory.size()));
  EXPECT_TRUE(is_error(refusal(kFirst, 1), Code::kInvalidArgument, "out of range"));
  EXPECT_TRUE(is_error(refusal(kSecond, 0), Code::kRefused, "not prepared"));
  node->receive(kFirst, wire::Prepare{5});
  EXPECT_TRUE(is_error(refusal(kFirst, 0), Code::kRefused, "not prepared"));
}

TEST_F(PreparedTest, APeerThatPassesTheCapLosesItsSession) {
  node->accept(kFirst, 5s);
  for (std::uint64_t id = 1; id <= prepared::kMaxLists; ++id)
    node->receive(kFirst, wire::Prepare{id, {piece}});
  EXPECT_TRUE(node->is_open(kFirst));
  node->receive(kFirst, wire::Prepare{9999, {piece}});
  EXPECT_EQ(sent<wire::Goodbye>().at(0).reason, Reason::kMalformed);
}

}  // namespace
}  // namespace protocol
}  // namespace towline
