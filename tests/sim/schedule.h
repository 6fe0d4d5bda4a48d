#pragma once

#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <stdexcept>
#include <vector>

#include "base/clock.h"

namespace towline::sim {

using namespace std::chrono_literals;

/// The first rule that the run has broken. It ends the run after the step, as nothing may be thrown through
/// the code under test.
inline std::string broken_rule;

template <class... Parts>
void require(bool holds, const Parts&... rule) {
  if (!holds && broken_rule.empty()) broken_rule = cat(rule...);
}

/// How often each thing has happened, as proof that the runs reach it.
using Sightings = std::map<std::string, std::uint64_t, std::less<>>;

/// True time, what is to happen in it, and the only source of chance.
class Schedule {
 public:
  Schedule(std::uint64_t seed, Sightings& sightings, bool traces)
      : dice_(seed), sightings_(sightings), traces_(traces) {}

  Time now() const { return now_; }

  void at(Time when, std::function<void()> event) {
    events_.push_back({std::max(when, now_), ++turns_, std::move(event)});
    std::ranges::push_heap(events_, is_later);
  }

  void after(Duration delay, std::function<void()> event) { at(now_ + delay, std::move(event)); }

  /// Throws once a rule is broken.
  void run_until(Time end) {
    while (broken_rule.empty() && !events_.empty() && events_.front().when <= end) {
      std::ranges::pop_heap(events_, is_later);
      const Event next = std::move(events_.back());
      events_.pop_back();
      now_ = next.when;
      fingerprint_ =
          fingerprint_ * 1'000'003 + next.turn + static_cast<std::uint64_t>(now_.time_since_epoch().count());
      require(++steps_ < kMostSteps, "the run comes to rest");
      next.run();
    }
    if (!broken_rule.empty()) throw std::runtime_error(broken_rule);
    now_ = std::max(now_, end);
  }

  void clear() { events_.clear(); }

  std::uint64_t below(std::uint64_t limit) { return dice_() % limit; }
  bool one_in(std::uint64_t odds) { return below(odds) == 0; }
  Duration up_to(Duration most) { return Duration(below(static_cast<std::uint64_t>(most.count()) + 1)); }
  /// As likely to be about `most` as a half, a quarter or a 128th of it.
  Duration any_scale(Duration most) { return up_to(most / (1 << below(8))); }

  template <class List>
  auto& pick(List& list) {
    return *std::next(list.begin(), static_cast<std::ptrdiff_t>(below(list.size())));
  }

  void saw(std::string_view what) {
    const auto found = sightings_.find(what);
    ++(found != sightings_.end() ? found->second : sightings_[std::string(what)]);
  }

  bool traces() const { return traces_; }

  template <class... Parts>
  void trace(const Parts&... parts) const {
    if (traces_)
      std::cout << cat(std::fixed, Seconds(now_.time_since_epoch()).count(), ' ', parts...) << '\n';
  }

  std::uint64_t steps() const { return steps_; }
  /// Equal for two runs only if the same events came at the same times.
  std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  static constexpr std::uint64_t kMostSteps = 1'000'000;

  struct Event {
    Time when;
    std::uint64_t turn;
    std::function<void()> run;
  };

  static constexpr auto is_later = [](const Event& left, const Event& right) {
    return std::tie(left.when, left.turn) > std::tie(right.when, right.turn);
  };

  std::mt19937_64 dice_;
  Sightings& sightings_;
  bool traces_;
  Time now_{};
  std::vector<Event> events_;
  std::uint64_t turns_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace towline::sim
