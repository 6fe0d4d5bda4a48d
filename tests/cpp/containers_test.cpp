// The containers of the protocol's tables, each against the simplest thing that does the same.
#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "base/list.h"
#include "base/slab.h"
#include "base/timer_heap.h"
#include "support.h"

namespace towline {
namespace {

struct Member {
  Id id = 0;
  Timer timer{};
  List<Member>::Link link{this};
};

constexpr unsigned slab_of(Id id) { return (id >> kPlaceBits) % (1U << kSlabBits); }

TEST(Slab, FindsWhatAMapWouldAndNeverRepeatsAnId) {
  Dice dice(1);
  Slab<Member> slab(3);
  std::map<Id, Member*> model;
  std::vector<Id> given;
  for (int step = 0; step < 20'000; ++step) {
    if (dice.below(100) >= model.size()) {
      Member& added = slab.add(std::make_unique<Member>());
      ASSERT_EQ(slab_of(added.id), 3U);
      given.push_back(added.id);
      model[added.id] = &added;
    } else {
      const auto leaving = std::next(model.begin(), static_cast<std::ptrdiff_t>(dice.below(model.size())));
      ASSERT_EQ(slab.take(leaving->first).get(), leaving->second);
      model.erase(leaving);
    }
    // An id of the past or the present, one that differs from it in a bit, and the next of its place.
    const Id known = given[given.size() - 1 - dice.below(std::min<std::size_t>(given.size(), 200))];
    for (const Id id :
         {known, known ^ (Id{1} << dice.below(64)), known + (Id{1} << (kPlaceBits + kSlabBits))})
      ASSERT_EQ(slab.find(id), model.contains(id) ? model.at(id) : nullptr);
    ASSERT_EQ(slab.size(), model.size());
  }
  EXPECT_EQ(slab.find(0), nullptr);
  EXPECT_EQ(std::set(given.begin(), given.end()).size(), given.size());
  const auto is_odd = [](const Member& member) { return member.id % 2 == 1; };
  std::vector<Id> listed = slab.ids(is_odd);
  std::ranges::sort(listed);
  std::vector<Id> expected;
  for (const auto& [id, member] : model) {
    if (is_odd(*member)) expected.push_back(id);
  }
  EXPECT_EQ(listed, expected);
}

void expect_same_order(const List<Member>& list, const std::list<Member*>& model) {
  std::list<Member*> members;
  for (Member& member : list) members.push_back(&member);
  EXPECT_EQ(members, model);
  EXPECT_EQ(list.empty(), model.empty());
  EXPECT_EQ(list.front(), model.empty() ? nullptr : model.front());
  EXPECT_EQ(list.back(), model.empty() ? nullptr : model.back());
}

TEST(List, KeepsTheOrderThatAStandardListWould) {
  Dice dice(2);
  std::array<List<Member>, 2> lists;
  std::array<std::list<Member*>, 2> models;
  std::array<std::unique_ptr<Member>, 12> members;
  for (auto& member : members) member = std::make_unique<Member>();
  for (int step = 0; step < 5000 && !HasFailure(); ++step) {
    std::unique_ptr<Member>& member = members.at(dice.below(members.size()));
    EXPECT_EQ(member->link.is_linked(),
              std::erase(models[0], member.get()) + std::erase(models[1], member.get()) > 0);
    const std::size_t which = dice.below(2);
    std::list<Member*>& model = models.at(which);
    const std::uint64_t roll = dice.below(4);
    if (roll == 0) {
      member->link.unlink();
    } else if (roll == 1) {
      member = std::make_unique<Member>();
    } else if (roll == 2 || model.empty()) {
      lists.at(which).push_back(member->link);
      model.push_back(member.get());
    } else {
      const auto before = std::next(model.begin(), static_cast<std::ptrdiff_t>(dice.below(model.size())));
      List<Member>::insert(member->link, (*before)->link);
      model.insert(before, member.get());
    }
    for (const std::size_t each : {0, 1}) expect_same_order(lists.at(each), models.at(each));
  }
}

TEST(TimerHeap, GivesEachDeadlineOnceAndTheEarliestFirst) {
  Dice dice(3);
  TimerHeap heap;
  std::array<Member, 100> members;
  std::array<Time, 100> model{};
  model.fill(kNever);
  for (std::size_t at = 0; at < members.size(); ++at) members.at(at).id = at + 1;
  for (int step = 0; step < 20'000; ++step) {
    const std::size_t at = dice.below(members.size());
    // Few times, so that many are equal.
    const Time time{std::chrono::seconds(dice.below(50))};
    const std::uint64_t roll = dice.below(10);
    if (roll < 6) {
      heap.set(members.at(at), model.at(at) = roll == 0 ? kNever : time);
    } else if (roll == 6) {
      heap.clear(members.at(at));
      model.at(at) = kNever;
    } else if (const Time earliest = std::ranges::min(model); earliest > time) {
      ASSERT_EQ(heap.pop(time), 0U);
    } else {
      ASSERT_EQ(std::exchange(model.at(heap.pop(time) - 1), kNever), earliest);
    }
    ASSERT_EQ(heap.next(), std::ranges::min(model));
    ASSERT_EQ(members.at(at).timer.when(), model.at(at));
  }
}

}  // namespace
}  // namespace towline
