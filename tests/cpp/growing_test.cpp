// Items that are offered before all their bytes are written.
#include "engine_fixture.h"
#include "node_fixture.h"

namespace towline {
namespace {

// A put of `pattern`. The bytes that it has yet to write are ones that no reader may see.
struct GrowingPut {
  GrowingPut(Node& node, std::size_t size, PutOptions options = {}, bool is_in_pool = false)
      : whole(pattern(size)),
        tensor(is_in_pool ? node.empty({std::ssize(whole)}, {}) : new_tensor(size)),
        op(start(node, std::move(options))) {}

  Op start(Node& node, PutOptions options) const {
    std::ranges::fill(bytes_in(tensor), '?');
    options.copy = false;
    options.ready = 0;
    return node.put("key", {{tensor}}, options);
  }

  void write_up_to(std::size_t end) {
    std::ranges::copy(std::span(whole).first(end).subspan(written),
                      bytes_in(tensor).subspan(written).begin());
    op.set_ready(written = end);
  }

  const std::vector<char> whole;
  const Tensor tensor;
  const Op op;
  std::size_t written = 0;
};

// The number of bytes that are not zero, in memory that a copy may be writing.
__attribute__((no_sanitize("thread"))) std::size_t count_landed(const volatile char* bytes,
                                                                std::size_t size) {
  std::size_t count = 0;
  for (std::size_t at = 0; at < size; ++at) count += bytes[at] != 0 ? 1 : 0;
  return count;
}

bool comes_to_have(const std::vector<char>& destination, std::size_t bytes) {
  return becomes_true([&] { return count_landed(destination.data(), bytes) == bytes; }) &&
         count_landed(destination.data(), destination.size()) == bytes;
}

TEST_P(Nodes, EachPartOfAGrowingItemLandsOnceItIsReady) {
  for (const std::size_t size : {std::size_t{1000}, 3 * kMiB + 5}) {
    for (const bool is_in_pool : {false, true}) {
      SCOPED_TRACE(cat(size, is_in_pool ? " bytes of the pool" : " bytes"));
      GrowingPut put(source, size, {}, is_in_pool);
      std::vector<char> landed(size);
      const Op get = reader.get_async(source.address(), "key", {.out = {{view_of(landed)}}});
      ASSERT_TRUE(becomes_true([&] { return source.stats().leases == 1; }));
      for (const std::size_t ready : {std::size_t{1}, size / 30, size / 2 + 3, size - 1}) {
        put.write_up_to(ready);
        EXPECT_TRUE(comes_to_have(landed, ready));
        EXPECT_FALSE(get.done() || put.op.done());
      }
      put.write_up_to(size);
      EXPECT_FALSE(end_of(get));
      EXPECT_TRUE(landed == put.whole);
      EXPECT_FALSE(end_of(put.op));
    }
  }
}

TEST_P(Nodes, ReadersOfAGrowingItemMayComeAtAnyTime) {
  constexpr int kReaders = 5;
  constexpr std::size_t kSteps = 200;
  GrowingPut put(source, kSteps * 20'001, {.readers = kReaders});
  std::atomic<std::size_t> step = 0;
  in_parallel(kReaders + 1, [&](int thread) {
    if (thread == kReaders) {
      for (; step < kSteps; ++step, std::this_thread::sleep_for(std::chrono::microseconds(100)))
        put.write_up_to((step + 1) * 20'001);
      return;
    }
    becomes_true([&] { return step >= kSteps * static_cast<std::size_t>(thread) / (kReaders - 1); });
    const Item got = reader.get(source.address(), "key");
    EXPECT_TRUE(std::ranges::equal(bytes_in(got.tensors.at(0)), put.whole));
  });
  EXPECT_FALSE(end_of(put.op));
}

TEST_P(Nodes, ASelectionOfAGrowingTensorWaitsForAllOfThat) {
  GrowingPut put(source, kMiB);
  put.write_up_to(kMiB / 2);
  const Op get = reader.get_async(source.address(), "key", {.select = {Index::slice(9)}});
  ASSERT_TRUE(becomes_true([&] { return source.stats().leases == 1; }));
  EXPECT_TRUE(fails_with(Code::kPending, "", [&] { get.result(Seconds(0.05)); }));
  put.write_up_to(kMiB);
  EXPECT_TRUE(std::ranges::equal(bytes_in(get.result().tensors.at(0)), std::span(put.whole).subspan(9)));
}

TEST_P(Nodes, AChecksumOfAGrowingItemIsThatOfItsFinalBytes) {
  Options checking = options();
  checking.checksum = true;
  Node checker(checking);
  for (const auto& [from, to] : {std::pair(&source, &checker), std::pair(&checker, &reader)}) {
    for (const std::size_t size : {std::size_t{1000}, kMiB + 1}) {
      GrowingPut put(*from, size);
      const Op get = to->get_async(from->address(), "key");
      ASSERT_TRUE(becomes_true([node = from] { return node->stats().leases == 1; }));
      put.write_up_to(size / 2);
      put.write_up_to(size);
      EXPECT_TRUE(std::ranges::equal(bytes_in(get.result().tensors.at(0)), put.whole));
      EXPECT_FALSE(end_of(put.op));
    }
  }
}

TEST_P(Nodes, AGrowingItemMayBeCancelledAtEitherEnd) {
  GrowingPut put(source, kMiB, {.readers = 2});
  put.write_up_to(kMiB / 4);
  std::vector<char> early(kMiB);
  std::vector<char> late(kMiB);
  const Op leaving = reader.get_async(source.address(), "key", {.out = {{view_of(early)}}});
  const Op staying = reader.get_async(source.address(), "key", {.out = {{view_of(late)}}});
  EXPECT_TRUE(comes_to_have(early, kMiB / 4));
  EXPECT_TRUE(leaving.cancel());
  put.write_up_to(kMiB / 2);
  EXPECT_TRUE(comes_to_have(late, kMiB / 2));

  EXPECT_TRUE(put.op.cancel());
  put.write_up_to(kMiB);
  EXPECT_TRUE(is_error(end_of(staying), Code::kExpired, "withdrew"));
  EXPECT_TRUE(comes_to_have(early, kMiB / 4) && comes_to_have(late, kMiB / 2));
}

TEST_P(Nodes, ASourceThatNeverFinishesCostsAReaderOnlyItsTimeout) {
  GrowingPut put(source, kMiB);
  put.write_up_to(kMiB / 2);
  const Op impatient = reader.get_async(source.address(), "key", {.timeout = Seconds(0.1)});
  EXPECT_TRUE(is_error(end_of(impatient), Code::kTimeout));
  EXPECT_EQ(reader.stats().pool_bytes_used, 0U);

  // That used up no reader.
  std::vector<char> landed(kMiB);
  const Op patient = reader.get_async(source.address(), "key", {.out = {{view_of(landed)}}});
  EXPECT_TRUE(comes_to_have(landed, kMiB / 2));
  source.close(Seconds(0));
  EXPECT_TRUE(is_error(end_of(patient), Code::kExpired, "closed"));
}

TEST_P(Nodes, ReadinessOnlyRisesAndEndsWithTheItem) {
  std::vector<char> sent = pattern(kMiB);
  EXPECT_TRUE(fails_with(Code::kInvalidArgument, "set copy to false",
                         [&] { source.put("key", {{view_of(sent)}}, {.ready = 0}); }));
  const Op put = source.put("key", {{view_of(sent)}}, {.copy = false, .ready = 100});
  put.set_ready(10);
  std::vector<char> landed(kMiB);
  const Op get = reader.get_async(source.address(), "key", {.out = {{view_of(landed)}}});
  get.set_ready(kMiB);
  EXPECT_TRUE(comes_to_have(landed, 100));
  put.set_ready(std::numeric_limits<std::uint64_t>::max());
  EXPECT_FALSE(end_of(get));
  EXPECT_TRUE(landed == sent);
}

}  // namespace

namespace protocol {
namespace {

TEST_F(EngineTest, TheLeaseOfAnItemThatStopsGrowingEndsAtMaxLease) {
  const Op op = node->start(calls::put("key", {{new_tensor(kBulk)}}, {.ttl = 1s, .copy = false, .ready = 1}));
  lease(kFirst);
  EXPECT_EQ(sent<wire::Grant>().at(0).unwritten, kBulk - 1);
  pass(59s);
  op.set_ready(10);
  op.set_ready(10);
  const auto told = sent<wire::Ready>();
  ASSERT_EQ(told.size(), 1U) << "once, and though the ttl has passed";
  EXPECT_EQ(told[0].unwritten, kBulk - 10);
  EXPECT_EQ(node->leases.at({kFirst, 7})->ready, 10U);
  pass(1s);
  EXPECT_TRUE(is_error(sent<wire::Deny>().at(0).why, Code::kExpired, "max_lease"));
  EXPECT_TRUE(is_error(outcome_of(op), Code::kExpired));
}

TEST_F(EngineTest, AReaderThatWaitsForRoomRemembersHowFarItsItemHasGrown) {
  std::optional<towline::Item> in_the_way = empty(6).result();
  const Op op = node->start(calls::get("peer:1", "key", {}));
  open("peer:1", {kFirst});
  node->receive(kFirst,
                wire::Grant{.request = id_of(op), .manifest = manifest_of(4 * kMiB), .unwritten = ~0ULL});
  for (const std::uint64_t unwritten : {kMiB, 3 * kMiB})
    node->receive(kFirst, wire::Ready{id_of(op), unwritten});
  EXPECT_TRUE(node->fetches.empty());
  in_the_way.reset();
  EXPECT_EQ(node->fetches.at(0).transfer->ready(), 3 * kMiB);
}

}  // namespace
}  // namespace protocol
}  // namespace towline
