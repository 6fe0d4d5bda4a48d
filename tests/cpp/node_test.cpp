// Whole nodes in one process, with many threads, so that the sanitizers see every path.
#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "node_fixture.h"

namespace towline {
namespace {

INSTANTIATE_TEST_SUITE_P(Paths, Nodes,
                         testing::Values(Options{.transport = Transport::kShm, .attach_limit = 64 * kMiB},
                                         Options{.transport = Transport::kShm, .isolate = true},
                                         Options{.transport = Transport::kTcp}),
                         [](const auto& path) { return std::to_string(path.index); });

// These need a device, so they are off unless they are asked for, as in the emulated guest.
INSTANTIATE_TEST_SUITE_P(DISABLED_Rdma, Nodes, testing::Values(Options{.transport = Transport::kRdma}),
                         [](const auto& path) { return std::to_string(path.index); });

TEST_P(Nodes, AnItemArrivesWithItsNamesAndMetadata) {
  std::vector<char> keys = pattern(kMiB, 1);
  std::vector<char> values = pattern(7, 2);
  Item item{{view_of(keys), view_of(values)}, "layer 0"};
  item.tensors[1].name = "values";
  const Op put = source.put("kv", item);
  std::promise<void> called;
  put.on_done([&] { called.set_value(); });

  const Item got = reader.get(source.address(), "kv");
  called.get_future().wait();
  EXPECT_EQ(got.metadata, "layer 0");
  ASSERT_EQ(got.tensors.size(), 2U);
  EXPECT_EQ(got.tensors[1].name, "values");
  EXPECT_TRUE(std::ranges::equal(keys, std::span(static_cast<char*>(got.tensors[0].data), keys.size())));
  EXPECT_TRUE(std::ranges::equal(values, std::span(static_cast<char*>(got.tensors[1].data), values.size())));
  EXPECT_EQ(source.stats().pool_bytes_used, 0U);
}

// Buffers are freed the moment that a status is final, so a late byte is a use after free.
TEST_P(Nodes, CancelsAtBothEndsLeaveExactBytesOrAnErrorAndNoLeak) {
  std::atomic<int> exact = 0;
  in_parallel(4, [&](int thread) {
    Dice dice(static_cast<std::uint64_t>(thread));
    for (int round = 0; round < 40; ++round) {
      const std::string key = cat(thread, '/', round);
      auto sent = std::make_unique<std::vector<char>>(
          pattern(1 + dice.below(dice.below(3) == 0 ? kKiB : 3 * kMiB), dice.below(99)));
      const std::vector<char> expected = *sent;
      std::vector<char> landed(expected.size());
      const Op put = source.put(key, {{view_of(*sent)}}, {.copy = dice.below(2) == 0});
      const Op get = reader.get_async(source.address(), key, {.out = {{view_of(landed)}}});
      const std::uint64_t fault = dice.below(3);
      attempt([&] { get.result(Seconds(static_cast<double>(dice.below(1500)) * 1e-6)); });
      if (fault == 1) {
        put.cancel();
        sent.reset();
        attempt([&] { get.result(Seconds(0.01)); });
      }
      if (fault != 0) get.cancel();
      if (const Outcome problem = attempt([&] { get.result(); })) {
        EXPECT_TRUE(fault != 0 &&
                    is_error(problem, problem->code() == Code::kExpired ? Code::kExpired : Code::kCancelled))
            << problem->what();
      } else {
        EXPECT_TRUE(landed == expected);
        ++exact;
      }
      put.cancel();
    }
  });
  EXPECT_GT(exact, 0);
  for (const Stats& stats : {source.stats(), reader.stats()}) {
    EXPECT_EQ(stats.pool_bytes_used + stats.registered_bytes + stats.offers + stats.leases + stats.gets, 0U);
  }
}

TEST_P(Nodes, PushesUnderCancelsAndEvictionsAreExactOrFail) {
  Options small = options();
  small.pool = 4 * kMiB;
  Node rank(small);
  const Watch watch = source.watch({rank.address()});
  in_parallel(3, [&](int thread) {
    Dice dice(static_cast<std::uint64_t>(thread));
    for (int round = 0; round < 30; ++round) {
      const std::string key = cat(thread, '/', round);
      const std::uint64_t content = dice.below(6);
      std::vector<char> sent = pattern(1 + content * 300 * kKiB, content);
      std::vector<char> landed(sent.size());
      const Op take = rank.take_async(key, {.out = {{view_of(landed)}}});
      const Op push = source.push({rank.address(), reader.address()}, key, {{view_of(sent)}},
                                  {.content = round % 2 == 0 ? cat(content) : "", .copy = round % 3 == 0});
      const bool cancels = dice.below(2) == 0;
      attempt([&] { push.result(Seconds(cancels ? static_cast<double>(dice.below(2000)) * 1e-6 : 60)); });
      if (cancels) source.cancel_at({rank.address()}, key).result();
      const Outcome pushed = attempt([&] { push.result(); });
      const Outcome taken = attempt([&] { take.result(); });
      EXPECT_TRUE(cancels || (!pushed && !taken));
      EXPECT_TRUE(taken || landed == sent);
      reader.cancel(key);
    }
  });
  EXPECT_FALSE(watch.poll().empty());
  rank.close();
  EXPECT_EQ(rank.stats().pool_bytes_used + rank.stats().cache_bytes + source.stats().pool_bytes_used, 0U);
}

// In quick succession, callers take over the watch, sessions move to mailboxes, and releases are held back.
TEST_P(Nodes, TheLastOfManySmallReadsEndsItsOffer) {
  constexpr int kReads = 30;
  for (const int callers : {1, 1, 3}) {
    in_parallel(callers, [&](int thread) {
      std::vector<char> sent = pattern(100, static_cast<std::size_t>(thread));
      const std::string key = cat(thread);
      const Op put = source.put(key, {{view_of(sent)}}, {.readers = kReads});
      for (int read = 0; read < kReads; ++read) {
        std::vector<char> landed(sent.size());
        reader.get(source.address(), key, {.out = {{view_of(landed)}}});
        EXPECT_EQ(landed, sent);
      }
      EXPECT_FALSE(attempt([&] { put.result(Seconds(60)); }));
    });
  }
}

TEST_P(Nodes, ClosingUnderLoadEndsEveryCall) {
  std::vector<char> bytes = pattern(2 * kMiB);
  source.put("key", {{view_of(bytes)}}, {.readers = 1'000'000, .copy = false});
  std::atomic<int> reads = 0;
  in_parallel(4, [&](int thread) {
    if (thread == 0) {
      while (reads < 10) std::this_thread::yield();
      return reader.close(Seconds(0));
    }
    Outcome problem;
    while (!(problem = attempt([&] { reader.get(source.address(), "key"); }))) ++reads;
    reads += 10;
    EXPECT_TRUE(is_error(problem, Code::kCancelled, "closed") ||
                is_error(problem, Code::kUnavailable, "closed"))
        << problem->what();
  });
  source.close();
  EXPECT_EQ(reader.stats().pool_bytes_used, 0U);
}

TEST_P(Nodes, RawTransfersStopWhenTheirRegionIsWithdrawn) {
  const std::vector<char> sent = pattern(3 * kMiB);
  const std::array<std::uint64_t, 1> length{sent.size()};
  const std::array here{reinterpret_cast<std::uint64_t>(sent.data())};
  source.raw().expose(here, length);
  in_parallel(3, [&](int thread) {
    Dice dice(static_cast<std::uint64_t>(thread));
    for (int round = 0; round < 10; ++round) {
      std::vector<char> region(sent.size());
      const std::array there{reinterpret_cast<std::uint64_t>(region.data())};
      reader.raw().expose(there, length);
      const Op write = source.raw().write(reader.address(), {here, there, length});
      attempt([&] { write.result(Seconds(round == 0 ? 60 : static_cast<double>(dice.below(2000)) * 1e-6)); });
      reader.raw().withdraw(there[0]);
      const bool exact = region == sent;
      std::ranges::fill(region, 0);
      const Outcome outcome = attempt([&] { write.result(); });
      EXPECT_TRUE(outcome ? round > 0 : exact);
      EXPECT_EQ(std::ranges::count(region, 0), std::ssize(sent));
    }
  });
  source.raw().withdraw(here[0]);
  EXPECT_EQ(source.stats().registered_bytes + reader.stats().registered_bytes, 0U);
}

TEST_P(Nodes, ATensorOutlivesItsNode) {
  Tensor tensor = Node(options()).empty({1024}, DType::parse("float32"));
  std::ranges::fill(std::span(static_cast<float*>(tensor.data), 1024), 2.5F);
  source.put("key", {{tensor}}, {.copy = false});
  tensor = {};
  EXPECT_EQ(static_cast<float*>(reader.get(source.address(), "key").tensors[0].data)[1023], 2.5F);
}

TEST_P(Nodes, BadTensorsAreRefused) {
  char byte = 0;
  const auto put = [&](std::vector<Tensor> tensors) {
    return attempt([&] { source.put("key", {std::move(tensors)}); });
  };
  EXPECT_TRUE(is_error(put({{.shape = {4}}}), Code::kInvalidArgument, "no memory"));
  EXPECT_TRUE(is_error(put({{.data = &byte, .dtype = {2, 7}}}), Code::kInvalidArgument, "not a dtype"));
  EXPECT_TRUE(
      is_error(put({{.data = &byte, .shape = {1}, .strides = {1, 1}}}), Code::kInvalidArgument, "2 strides"));
  EXPECT_TRUE(is_error(put({{.data = &byte}, {.data = &byte}}), Code::kInvalidArgument, "have the name"));
}

TEST(Interrupts, OneThatThrowsEndsTheCallsOperation) {
  Node node({.pool = kMiB});
  const Interrupt throwing = []() -> bool { throw std::logic_error("from the caller"); };
  EXPECT_THROW(node.take("key", {.interrupt = throwing}), std::logic_error);
  EXPECT_EQ(node.stats().takes, 0U);
}

}  // namespace
}  // namespace towline
