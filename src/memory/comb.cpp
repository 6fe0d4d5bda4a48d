#include "memory/comb.h"

#include <iterator>

namespace towline {

Pattern Pattern::of(std::uint64_t run, std::vector<Step> steps) {
  std::ranges::sort(steps);
  Pattern pattern{run};
  std::uint64_t extent = run;
  for (const Step step : steps) {
    if (step.span() == 0) continue;
    Step* inner = pattern.steps.empty() ? nullptr : &pattern.steps.back();
    if (step.stride < extent || (inner == nullptr && step.stride == extent)) {
      pattern = {extent + step.span()};
    } else if (inner != nullptr && step.stride == inner->stride * inner->count) {
      inner->count *= step.count;
    } else {
      pattern.steps.push_back(step);
    }
    extent += step.span();
  }
  return pattern;
}

std::uint64_t Pattern::extent() const {
  std::uint64_t bytes = run;
  for (const Step step : steps) bytes += step.span();
  return bytes;
}

Collisions::Collisions(std::uint64_t low, const Pattern& placed, const Pattern& moving, std::uint64_t origin)
    : low_(Wide{low} - origin - moving.extent() + 1), run_(Wide{placed.run} + moving.run - 1) {
  std::vector<Step> steps;
  std::ranges::merge(placed.steps, moving.steps, std::back_inserter(steps));
  Wide extent = run_;
  for (const Step step : steps) {
    if (levels_.empty() && step.stride <= run_) {
      run_ += step.span();
    } else if (!levels_.empty() && step.stride == levels_.back().stride) {
      levels_.back().count += step.count - 1;
    } else {
      levels_.push_back({step.stride, step.count, extent});
    }
    extent += step.span();
  }
}

// Any length is two of the power of two below it, which overlap. Each size that is cut so doubles the combs.
std::pair<Pattern, std::vector<std::uint64_t>> in_powers_of_two(const Comb& comb) {
  constexpr std::size_t kMostCombs = 16;
  Pattern pattern = comb.pattern;
  std::vector<std::uint64_t> lows{comb.low};
  const auto cut = [&lows](std::uint64_t& count, std::uint64_t stride) {
    const std::uint64_t rest = count - std::bit_floor(count);
    if (rest == 0 || lows.size() == kMostCombs) return;
    count -= rest;
    for (std::size_t index = lows.size(); index-- > 0;) lows.push_back(lows[index] + rest * stride);
  };
  cut(pattern.run, 1);
  for (Step& step : pattern.steps) cut(step.count, step.stride);
  return {std::move(pattern), std::move(lows)};
}

}  // namespace towline
