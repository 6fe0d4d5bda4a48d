#include "protocol/hop_watch.h"
#include "protocol/relay_plan.h"
#include "recording_executor.h"
#include "support.h"
#include "transport/transfer.h"

#include <numeric>

namespace towline::protocol {
namespace {

using Upstreams = std::vector<std::optional<std::size_t>>;
using Verdict = HopWatch::Verdict;
using namespace std::chrono_literals;

constexpr std::uint64_t kHopBytes = 256 * kKiB;

std::vector<std::uint64_t> so_many_hosts(std::size_t count) {
  std::vector<std::uint64_t> hosts(count);
  std::iota(hosts.begin(), hosts.end(), 1);
  return hosts;
}

TEST(RelayPlan, ALargeItemTakesAChainOfHostsAndEntersEachOnce) {
  EXPECT_EQ(plan_relays({9, 5, 0, 9, 5, 7}, 128 * kMiB, kHopBytes), (Upstreams{5, {}, {}, 0, 1, 1}));
  EXPECT_EQ(
      std::ranges::count(plan_relays(so_many_hosts(8), 128 * kMiB, kHopBytes), std::optional<std::size_t>()),
      1);
}

TEST(RelayPlan, ASmallItemOrManyHostsWidenTheTree) {
  EXPECT_EQ(plan_relays({1, 2, 2}, 100 * kKiB, kHopBytes), (Upstreams{{}, {}, 1}));
  EXPECT_EQ(plan_relays({1, 2, 3}, kMiB, kHopBytes), Upstreams(3));
  EXPECT_EQ(plan_relays({1, 2, 3}, kMiB, kHopBytes, 4), (Upstreams{{}, 0, 1}));
  const Upstreams upstreams = plan_relays(so_many_hosts(1024), 128 * kMiB, kHopBytes);
  EXPECT_EQ(std::ranges::count(upstreams, std::optional<std::size_t>()), 2);
  for (std::size_t rank = 0; rank < upstreams.size(); ++rank)
    EXPECT_LE(upstreams[rank].value_or(0), rank / 2);
  EXPECT_EQ(plan_relays({0, 0}, kMiB, kHopBytes), Upstreams(2));
}

// Reviews a hop of 1 GiB until it is given up or has ended. The paces are in MiB for each review.
struct Hop {
  std::uint64_t upstream_pace;
  std::uint64_t own_pace;
  std::uint64_t direct_pace;
  bool upstream_doubts = false;
  bool is_neighbour = false;
  std::uint64_t others_pace = 0;
  int samples = 0;

  Verdict run() {
    constexpr std::uint64_t kSize = 1024 * kMiB;
    Time now{};
    HopWatch watch(now, 1s, kSize, 0, is_neighbour);
    for (std::uint64_t ready = 0, landed = 0, others = 0; landed < kSize; others += others_pace * kMiB) {
      now += 200ms;
      ready = std::min(ready + upstream_pace * kMiB, kSize);
      watch.on_word(now, upstream_doubts);
      if (ready > landed) watch.on_landed(now, landed = std::min(landed + own_pace * kMiB, ready));
      const Verdict verdict = watch.review(now, ready, landed + others, true);
      if (verdict > Verdict::kSample) return verdict;
      if (verdict == Verdict::kSample) ++samples, watch.on_sampled(direct_pace * kMiB);
    }
    return Verdict::kGoOn;
  }
};

TEST(HopWatch, AHopThatKeepsUpCostsTheSenderNothing) {
  for (Hop hop : {Hop{20, 20, 100}, Hop{100, 1, 100, true, true}}) {
    EXPECT_EQ(hop.run(), Verdict::kGoOn);
    EXPECT_EQ(hop.samples, 0);
  }
}

TEST(HopWatch, ASlowHopIsLeftOnlyForASenderThatIsMuchFaster) {
  EXPECT_EQ((Hop{20, 2, 20}.run()), Verdict::kSlow);
  EXPECT_EQ((Hop{2, 20, 20, true}.run()), Verdict::kSlow);
  for (Hop hop : {Hop{20, 2, 2}, Hop{20, 20, 20, true}, Hop{1, 1, 20, true, false, 19}}) {
    EXPECT_EQ(hop.run(), Verdict::kGoOn);
    EXPECT_GE(hop.samples, 1);
    EXPECT_LE(hop.samples, 5);
  }
}

TEST(HopWatch, AnUpstreamThatIsSilentOrGetsNowhereIsLeft) {
  HopWatch watch(Time(), 1s, kMiB, 0, true);
  EXPECT_EQ(watch.review(Time(999ms), 0, 0, true), Verdict::kGoOn);
  EXPECT_EQ(watch.review(Time(1s), 0, 0, true), Verdict::kSilent);
  EXPECT_EQ((Hop{0, 20, 20, true}.run()), Verdict::kSlow);
}

// The bytes of a hop that fails were never confirmed.
TEST(Relay, ARankHoldsBackItsLastPageAndCutsOffItsReadersWhenItStartsAgain) {
  constexpr SessionId kSender = 1;
  constexpr SessionId kUpstream = 2;
  constexpr SessionId kDownstream = 3;
  constexpr std::uint64_t kSize = kMiB;
  const Options options{.pool = kSize, .prefault = false};
  const auto node = std::make_shared<RecordingExecutor>(options, std::make_shared<Pool>(options));
  const auto latest = [&]<class Message>(SessionId session, std::optional<Message> found) {
    for (const RecordingExecutor::Frame& frame : node->frames) {
      const wire::Message message = frame.message();
      if (frame.session == session && std::holds_alternative<Message>(message))
        found = std::get<Message>(message);
    }
    return found;
  };
  node->accept(kSender, 5s, "sender:1");
  node->accept(kDownstream, 5s);
  node->receive(kSender, wire::Announce{1, 9, "key", "", "", manifest_of(kSize), 60'000});
  node->receive(kSender, wire::Commit{1, {"upstream:1", 7, 8}, 1});
  node->turn(
      [](Engine& engine) { engine.opened("upstream:1", {.session = kUpstream, .incarnation = 7}, 5s); });
  const wire::RequestId hop = latest(kUpstream, std::optional<wire::Get>()).value().request;
  node->receive(kUpstream, wire::Grant{hop, manifest_of(kSize)});
  node->receive(
      kDownstream,
      wire::Get{5, cat("\xffrelay ", latest(kSender, std::optional<wire::Progress>()).value().relay)});
  node->fetches.back().transfer->tell_progress({0, kSize});
  EXPECT_EQ(latest(kDownstream, std::optional<wire::Ready>()).value().unwritten, 4 * kKiB);

  node->lose(kUpstream, Error(Code::kPeerLost, "it has died"));
  EXPECT_TRUE(latest(kSender, std::optional<wire::Progress>()).value().bypasses);
  EXPECT_EQ(latest(kSender, std::optional<wire::Get>()).value().push, 9);
  EXPECT_TRUE(latest(kDownstream, std::optional<wire::Deny>()));
  node->turn([](Engine& engine) { engine.abort(); });
}

TEST(Relay, OnlyWhatHasLandedWithoutAGapIsPassedOn) {
  std::vector<char> memory(40);
  Transfer transfer(Layout::of_bytes({memory.data(), memory.size()}), [](const Outcome& /*unused*/) {});
  std::vector<std::uint64_t> told;
  transfer.observe([&](std::uint64_t bytes) { told.push_back(bytes); });
  for (const std::uint64_t offset : {20, 0, 10}) transfer.tell_progress({offset, 10});
  EXPECT_EQ(told, (std::vector<std::uint64_t>{10, 30}));
}

}  // namespace
}  // namespace towline::protocol
