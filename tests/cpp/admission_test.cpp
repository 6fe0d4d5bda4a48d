#include "protocol/admission.h"

#include <deque>

#include "support.h"

namespace towline::protocol {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kUnit = Allocator::kAlignment;

// Sizes are in pages.
class Pooled {
 public:
  using Id = Admission::Id;

  explicit Pooled(std::uint64_t pages, const char* device = "cpu", double receive_share = 0)
      : admission(options_of(pages, device, receive_share)) {}

  Id ask(std::uint64_t pages, Use use = Use::kReceived, const std::string& key = "key", bool is_put = false) {
    admission.request(++last_id_, {use, pages * kUnit, key, is_put});
    decide();
    return last_id_;
  }
  Id put(const std::string& key, std::uint64_t pages) {
    const Id id = ask(pages, Use::kOffer, key, true);
    if (has(id)) offer(id);
    return id;
  }
  void offer(Id id) {
    admission.set_offered(slots.at(id), id);
    decide();
  }
  void free(Id id) {
    admission.free(slots.extract(id).mapped());
    decide();
  }
  void cache(Id id) { admission.set_evictable(slots.at(id), id); }
  void pass(Duration time) {
    now += time;
    decide();
  }
  void decide() {
    while (const auto decision = admission.decide(0, now)) {
      for (const Id victim : decision->evicted)
        evicted_pages += slots.extract(victim).mapped().length / kUnit;
      if (decision->replaced != 0) replaced.push_back(decision->replaced);
      if (decision->replaced == 0) slots.emplace(decision->id, decision->slot);
    }
  }
  bool has(Id id) const { return slots.contains(id); }
  Stats stats() const {
    Stats stats;
    admission.report(stats);
    for (auto& [id, holder] : admission.holders(16, now)) stats.pool_holders.push_back(std::move(holder));
    return stats;
  }

  Admission admission;
  Time now = Time{} + 1h;
  std::map<Id, Slot> slots;
  std::vector<Id> replaced;
  std::uint64_t evicted_pages = 0;

 private:
  static Options options_of(std::uint64_t pages, const char* device, double receive_share) {
    Options options{.pool = pages * kUnit};
    options.device = device;
    options.receive_share = receive_share;
    return options;
  }

  Id last_id_ = 0;
};

TEST(FitQueue, FindsWhatASearchInOrderFinds) {
  Dice dice(1);
  FitQueue<std::uint64_t> queue;
  std::map<std::uint64_t, std::uint64_t> sizes;
  for (std::uint64_t turn = 1; turn < 5000; ++turn) {
    std::uint64_t& size = sizes[turn] = dice.below(100);
    queue.push(turn, &size, size);
    while (sizes.size() > turn % 700 / 7 + dice.below(3)) {
      const auto gone = std::next(sizes.begin(), static_cast<std::ptrdiff_t>(dice.below(sizes.size())));
      queue.erase(gone->first);
      sizes.erase(gone);
    }
    const std::uint64_t most = dice.below(30);
    const std::uint64_t from = dice.below(2) * (turn + 1 - dice.below(std::min<std::uint64_t>(turn, 100)));
    const auto found = std::find_if(sizes.lower_bound(from), sizes.end(),
                                    [&](const auto& one) { return one.second <= most; });
    ASSERT_EQ(queue.first(most, from), found == sizes.end() ? nullptr : &found->second) << turn;
  }
}

// No page has two holders, and whatever fits is admitted once time has passed.
TEST(Admission, AgreesWithAMapOfPages) {
  for (const char* device : {"cpu", "cuda"}) {
    Pooled pool(100, device);
    Dice dice(1);
    std::set<Pooled::Id> cached;
    std::map<Pooled::Id, std::uint64_t> asked;
    std::set<Pooled::Id> puts;
    std::size_t replacements = 0;
    for (int step = 0; step < 20'000; ++step) {
      const std::uint64_t pages = 1 + dice.below(dice.below(4) == 0 ? 60 : 8);
      const auto any = [&](const auto& table) {
        return std::next(table.begin(), static_cast<std::ptrdiff_t>(dice.below(table.size())))->first;
      };
      const std::uint64_t roll = dice.below(10);
      if (roll < 2) {
        asked[pool.ask(pages)] = pages;
      } else if (roll < 4) {
        asked[*puts.insert(pool.put(cat("key", dice.below(2)), pages)).first] = pages;
      } else if (roll < 5 || asked.size() > 5) {
        if (!asked.empty()) pool.admission.withdraw(any(asked));
      } else if (!pool.slots.empty()) {
        const Pooled::Id id = any(pool.slots);
        if (roll < 8 || puts.contains(id)) {
          pool.free(id);
        } else if (cached.insert(id).second) {
          pool.cache(id);
        } else {
          pool.admission.pin(pool.slots.at(id));
          cached.erase(id);
        }
      }
      pool.decide();
      if (dice.below(4) > 0) continue;
      for (; replacements < pool.replaced.size() || pool.admission.next_review() != kNever; pool.pass(8s)) {
        if (replacements == pool.replaced.size()) continue;
        if (const Pooled::Id old = pool.replaced[replacements++]; pool.has(old)) pool.free(old);
      }

      std::vector<int> holders(100);
      std::vector<bool> is_pinned(100);
      for (const auto& [id, slot] : pool.slots) {
        std::uint64_t length = 0;
        for (const Range extent : slot.extents()) {
          for (std::uint64_t page = extent.offset / kUnit; page < extent.end() / kUnit;
               ++page, length += kUnit) {
            ASSERT_EQ(holders.at(page)++, 0);
            is_pinned[page] = !cached.contains(id);
          }
        }
        ASSERT_EQ(length, slot.length);
      }
      std::uint64_t room = 0;
      std::uint64_t run = 0;
      for (const bool page : is_pinned) {
        run = page ? (device == std::string("cpu") ? run : 0) : run + 1;
        room = std::max(room, run);
      }
      ASSERT_EQ(pool.stats().pool_largest_gap, room * kUnit) << device << step;
      ASSERT_EQ(pool.stats().pool_bytes_used / kUnit, std::ranges::count(is_pinned, true) + 0U);
      std::erase_if(asked, [&](const auto& one) { return !pool.admission.is_waiting(one.first); });
      for (const auto& [id, wanted] : asked) ASSERT_GT(wanted, room) << device << step;
    }
    EXPECT_GT(replacements, 50U);
    EXPECT_GT(pool.evicted_pages, 500U);
  }
}

TEST(Admission, ALargeItemEvictsAboutItsOwnSize) {
  for (const char* device : {"cpu", "cuda"}) {
    Pooled pool(7000, device);
    std::vector<Pooled::Id> unused(1000);
    for (Pooled::Id& id : unused) id = pool.ask(7);
    for (std::size_t index = 0; index < unused.size(); ++index) pool.cache(unused[(index + 1) * 389 % 1000]);
    EXPECT_TRUE(pool.has(pool.ask(500)));
    EXPECT_LE(pool.evicted_pages, 500U + 2 * 7) << device;
    EXPECT_FALSE(pool.has(unused[389])) << "the oldest is among them";
  }
}

TEST(Admission, ABusyCacheDoesNotCrumbleIntoPages) {
  constexpr std::uint64_t kPages = 1U << 18U;
  Pooled pool(kPages);
  Dice dice(1);
  for (int step = 0; step < 30'000; ++step) {
    const std::uint64_t before = pool.evicted_pages;
    const std::uint64_t pages = 1 + dice.below(2000);
    pool.cache(pool.ask(pages));
    ASSERT_LT(pool.evicted_pages - before, pages + 2000);
    const auto used = pool.slots.lower_bound(pool.slots.rbegin()->first - dice.below(pool.slots.size()));
    pool.admission.pin(used->second);
    pool.cache(used->first);
  }
  std::size_t extents = 0;
  for (const auto& [id, slot] : pool.slots) extents += slot.extents().size();
  EXPECT_LT(extents, 5000U);
  EXPECT_GT(pool.stats().cache_bytes, kPages * kUnit * 9 / 10);
}

TEST(Admission, ExtentsLeaveMappingsToTheProgram) {
  constexpr std::uint64_t kMost = PoolSpace::kMostExtents;
  Pooled pool(2 * kMost + 20);
  for (std::uint64_t page = 0; page < 2 * kMost + 20; ++page) pool.ask(1, Use::kTensor);
  for (Pooled::Id id = 1; id <= 2 * kMost + 20; id += 2) pool.free(id);
  EXPECT_EQ(pool.stats().pool_largest_gap, kMost * kUnit);
  const Pooled::Id scattered = pool.ask(kMost, Use::kTensor);
  const Pooled::Id next = pool.ask(2);
  EXPECT_TRUE(is_error(pool.admission.shortage(next, 0), Code::kPoolFull, "at most 1 piece"));
  EXPECT_TRUE(pool.has(pool.ask(1)));
  pool.free(scattered);
  EXPECT_TRUE(pool.has(next));
}

TEST(Admission, SmallerItemsPassOneThatNoPassingRoomWouldAdmit) {
  Pooled pool(64);
  const Pooled::Id lasting = pool.ask(24, Use::kTensor);
  const Pooled::Id large = pool.ask(48);
  const Pooled::Id small = pool.ask(40);
  EXPECT_TRUE(pool.has(small) && !pool.has(large));
  EXPECT_EQ(pool.admission.next_review(), kNever);
  pool.free(small);
  pool.free(lasting);
  EXPECT_TRUE(pool.has(large));
}

TEST(Admission, ARequestThatWouldNotFitAnywayBlamesNoOther) {
  Pooled pool(64);
  pool.ask(64, Use::kReceived, "held");
  pool.ask(8, Use::kReceived, "first");
  const Error why = pool.admission.shortage(pool.ask(8, Use::kReceived, "second"), 0);
  EXPECT_TRUE(is_error(why, Code::kPoolFull, "by the deadline: 0 B of 256 KiB is free"));
}

TEST(Admission, RoomThatIsAboutToBeFreedGoesToTheFirstWhoAsked) {
  Pooled pool(64);
  const Pooled::Id held = pool.ask(40, Use::kReceived, "held");
  const Pooled::Id large = pool.ask(48, Use::kReceived, "large");
  const Pooled::Id small = pool.ask(20, Use::kTensor);
  const Error why = pool.admission.shortage(small, 0);
  EXPECT_TRUE(is_error(why, Code::kPoolFull, "\"large\" (192 KiB) waits ahead"));
  EXPECT_TRUE(is_error(why, Code::kPoolFull, "held by received \"held\""));
  EXPECT_TRUE(why.reason() == Reason::kNoRoom && !why.hint().empty());
  pool.free(held);
  EXPECT_TRUE(pool.has(large) && !pool.has(small));
}

TEST(Admission, AGuessThatRoomWillBeFreedLapses) {
  Pooled pool(64);
  pool.ask(40);
  pool.ask(48);
  const Pooled::Id small = pool.ask(1);
  ASSERT_EQ(pool.admission.next_review(), pool.now + 1s);
  pool.pass(1s);
  EXPECT_TRUE(pool.has(small));
}

// Half of the pool is in use by small items at any time, each of which is held for `life`.
TEST(Admission, AStreamOfSmallItemsDoesNotStarveALargeOne) {
  for (const Use small : {Use::kReceived, Use::kOffer, Use::kTensor}) {
    for (const Use use : {Use::kReceived, Use::kOffer}) {
      for (const Duration life : {Duration(40ms), Duration(3s), Duration(20s)}) {
        Pooled pool(64);
        pool.ask(8, Use::kTensor);
        std::deque<Pooled::Id> held;
        Pooled::Id large = 0;
        for (int step = 0; step < 100 && !pool.has(large); ++step) {
          held.push_back(pool.ask(4, small));
          if (step == 20) large = pool.ask(55, use);
          pool.pass(life / 8);
          if (held.size() < 8) continue;
          if (!pool.admission.withdraw(held.front())) pool.free(held.front());
          held.pop_front();
        }
        EXPECT_TRUE(pool.has(large)) << format_duration(life);
      }
    }
  }
}

TEST(Admission, APutThatWaitsForItsShareHoldsUpNoReceiver) {
  Pooled pool(64, "cpu", 0.25);
  pool.put("first", 40);
  EXPECT_FALSE(pool.has(pool.put("second", 20)));
  EXPECT_TRUE(pool.has(pool.ask(24)));
}

// In a search of the queue for each, this would take minutes.
TEST(Admission, ManyWaitersAreNotSearched) {
  Pooled pool(1U << 20U);
  pool.ask((1U << 20U) - 10, Use::kTensor);
  for (std::uint64_t waiter = 0; waiter < 100'000; ++waiter) pool.ask(11 + waiter);
  for (int passer = 0; passer < 100'000; ++passer) pool.free(pool.ask(10));
  EXPECT_EQ(pool.stats().pool_waiters, 100'000U);
}

TEST(Admission, AnOfferIsReplacedEarlyOnlyOnceItsRoomIsSureToSuffice) {
  Pooled pool(64);
  const Pooled::Id old = pool.put("key", 30);
  const Pooled::Id tensor = pool.ask(20, Use::kTensor);
  pool.pass(10s);
  const Pooled::Id rival = pool.ask(55);
  const Pooled::Id put = pool.put("key", 50);
  EXPECT_TRUE(pool.replaced.empty());
  pool.free(tensor);
  ASSERT_EQ(pool.replaced, std::vector{old});
  EXPECT_FALSE(pool.has(put)) << "not while a reader may be reading";
  EXPECT_FALSE(pool.has(pool.ask(15)));
  pool.free(old);
  EXPECT_TRUE(pool.has(put) && !pool.has(rival));
}

TEST(Admission, AnOfferStaysIfItsSuccessorWouldFindNoGap) {
  Pooled pool(64, "cuda");
  pool.put("key", 30);
  pool.ask(10, Use::kTensor);
  const Pooled::Id put = pool.put("key", 40);
  EXPECT_TRUE(pool.has(pool.ask(24)));
  EXPECT_TRUE(pool.replaced.empty() && pool.admission.withdraw(put));
}

TEST(Admission, AnOfferStaysDuringTheCopyIfBothVersionsFit) {
  Pooled pool(64, "cpu", 0.25);
  pool.put("key", 30);
  EXPECT_TRUE(pool.has(pool.put("key", 30)) && pool.replaced.empty());
}

TEST(Admission, APutThatWaitsTakesTheRoomOfAVersionThatCameMeanwhile) {
  Pooled pool(64);
  const Pooled::Id copying = pool.ask(40, Use::kOffer, "key", true);
  const Pooled::Id put = pool.put("key", 40);
  pool.offer(copying);
  ASSERT_EQ(pool.replaced, std::vector{copying});
  pool.free(copying);
  EXPECT_TRUE(pool.has(put));
}

}  // namespace
}  // namespace towline::protocol
