// NICs that a test controls, for what Soft-RoCE cannot be made to do: refuse to destroy a queue pair, fail
// only some READs, finish them out of order, stand still at a chosen moment, or come in eights.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "transport/verbs/nic.h"

namespace towline {

struct NicFaults {
  /// These concern payload, and let probes through. The first NIC finishes only so many more chains.
  std::atomic<int> allowance = std::numeric_limits<int>::max();
  std::atomic<bool> drops = false;
  Range unreachable_memory{};
  std::atomic<bool> refuses_to_destroy = false;
  std::atomic<bool> refuses_to_register = false;
  /// Connecting two NICs fails after a while, unless they are these.
  std::optional<std::pair<int, int>> only_route{};

  std::atomic<int> posted = 0;
  std::atomic<int> refusals = 0;
  std::atomic<int> access_errors = 0;
  std::atomic<int> halts = 0;
};

/// Its READs copy within this process when it is polled, the latest first.
class FakeNic final : public verbs::Nic, public std::enable_shared_from_this<FakeNic> {
 public:
  FakeNic(std::shared_ptr<NicFaults> faults, std::uint16_t number, unsigned gigabits)
      : faults_(std::move(faults)),
        number_(number),
        port_{cat("test", number)},
        facts_{.name = port_.name, .gigabits = gigabits} {}

  const wire::Port& port() const override { return port_; }
  const NicStats& facts() const override { return facts_; }
  std::string location() const override { return {}; }

  verbs::Registration register_memory(Range /*addresses*/, verbs::Rights /*rights*/,
                                      const Fd& /*file*/) override {
    faults_->refusals += faults_->refuses_to_register ? 1 : 0;
    if (faults_->refuses_to_register) fail(Code::kUnavailable, "no memory can be locked");
    return {kLocalKey + number_, kRemoteKey, std::make_shared<char>()};
  }

  std::unique_ptr<verbs::QueuePair> create_pair(Role /*role*/) override {
    return std::make_unique<Pair>(shared_from_this());
  }

  std::vector<verbs::Completion> poll() override {
    const std::lock_guard lock(mutex_);
    std::vector<verbs::Completion> finished;
    chains_.remove_if([&](const Chain& chain) {
      const bool is_limited = is_payload(chain.reads) && number_ == 0;
      if (is_limited && faults_->allowance <= 0) return false;
      faults_->allowance -= is_limited ? 1 : 0;
      finished.push_back({chain.tag, attempt([&] { carry(chain.reads); })});
      return true;
    });
    return finished;
  }

  /// Only a GPU's memory needs one.
  std::unique_ptr<verbs::Nic> with_own_queue() const override { fail(Code::kUnavailable, "there is no GPU"); }

 private:
  static constexpr std::uint64_t kLocalKey = std::uint64_t{1} << 40U;
  static constexpr std::uint64_t kRemoteKey = std::uint64_t{1} << 50U;

  struct Chain {
    const verbs::QueuePair* pair;
    std::uint64_t tag;
    std::vector<verbs::Read> reads;
  };

  class Pair final : public verbs::QueuePair {
   public:
    explicit Pair(std::shared_ptr<FakeNic> nic) : nic_(std::move(nic)), end_{.lid = nic_->number_} {}

    const wire::QueueEnd& end() const override { return end_; }

    void connect(const wire::QueueEnd& other) override {
      const std::pair<int, int> route = std::minmax(end_.lid, other.lid);
      if (faults().only_route.value_or(route) == route) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      fail(Code::kUnavailable, "no route");
    }

    void post(std::span<const verbs::Read> chain, std::uint64_t tag) override {
      const std::lock_guard lock(nic_->mutex_);
      nic_->chains_.push_front({this, tag, {chain.begin(), chain.end()}});
      faults().posted += is_payload(chain) ? 1 : 0;
      EXPECT_LE(std::ranges::count(nic_->chains_, this, &Chain::pair), static_cast<std::ptrdiff_t>(kChains));
    }

    void halt() override { ++faults().halts; }

    bool fence() override {
      const bool refuses = faults().refuses_to_destroy;
      faults().refusals += refuses ? 1 : 0;
      const std::lock_guard lock(nic_->mutex_);
      nic_->chains_.remove_if([&](const Chain& chain) { return chain.pair == this && !refuses; });
      return !refuses;
    }

   private:
    NicFaults& faults() const { return *nic_->faults_; }

    std::shared_ptr<FakeNic> nic_;
    wire::QueueEnd end_;
  };

  static bool is_payload(std::span<const verbs::Read> chain) { return chain.back().length > 8; }

  void carry(std::span<const verbs::Read> chain) const {
    if (is_payload(chain) && faults_->drops) fail(Code::kUnavailable, "long packets are dropped");
    for (const verbs::Read& read : chain) {
      EXPECT_TRUE(read.to_key == kLocalKey + number_ && read.from_key == kRemoteKey);
      if (faults_->unreachable_memory.contains({read.from, 1})) {
        ++faults_->access_errors;
        fail(Code::kUnavailable, "remote access error");
      }
      std::memcpy(reinterpret_cast<char*>(read.to), reinterpret_cast<char*>(read.from), read.length);
    }
  }

  std::shared_ptr<NicFaults> faults_;
  std::uint16_t number_;
  wire::Port port_;
  NicStats facts_;
  std::mutex mutex_;
  std::list<Chain> chains_;
};

}  // namespace towline
