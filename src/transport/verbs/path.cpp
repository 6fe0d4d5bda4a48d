#include "transport/verbs/path.h"

namespace towline::verbs {
namespace {

// Eight NICs at each end can fail in 64 ways.
constexpr std::size_t kNamedProblems = 3;
constexpr Duration kUnreachableFor = std::chrono::minutes(1);

}  // namespace

void Path::note_rail(const std::string& name, const std::string& problem) {
  std::unique_lock lock(mutex_);
  const auto [known, is_new] = problems_by_rail_.try_emplace(name);
  const bool has_worked = std::exchange(known->second, problem).empty() && !is_new;
  lock.unlock();
  if (has_worked && !problem.empty())
    fabric_->warn(Fallback::kNone, cat("RDMA from ", peer_, " has lost ", name, ": ", problem));
}

void Path::note_staging(const std::string& problem) {
  std::unique_lock lock(mutex_);
  const bool is_news = std::exchange(staging_problem_, problem).empty() && !problem.empty();
  lock.unlock();
  if (is_news) fabric_->warn(Fallback::kNone, cat("RDMA from ", peer_, " lacks a buffer: ", problem));
}

void Path::note_unreachable(std::pair<std::uint64_t, std::uint64_t> ends) {
  std::unique_lock lock(mutex_);
  std::erase_if(unreachable_until_, [](const auto& entry) { return entry.second <= Clock::now(); });
  unreachable_until_[ends] = Clock::now() + kUnreachableFor;
  const bool is_news = !std::exchange(has_told_of_unreachable_, true);
  lock.unlock();
  if (is_news) {
    fabric_->warn(Fallback::kRdmaStaged,
                  cat("RDMA from ", peer_,
                      " goes through host memory, as READs of memory that is registered have "
                      "failed; with a GPU, check ACS and the IOMMU at both ends"));
  }
}

bool Path::is_unreachable(std::pair<std::uint64_t, std::uint64_t> ends) const {
  const std::lock_guard lock(mutex_);
  const auto found = unreachable_until_.find(ends);
  return found != unreachable_until_.end() && Clock::now() < found->second;
}

std::string Path::problems() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, std::string> names_by_problem;
  for (const auto& [name, problem] : problems_by_rail_) {
    if (!problem.empty()) add_to_list(names_by_problem[problem], name);
  }
  std::string text = staging_problem_.empty() ? "" : "staging: " + staging_problem_;
  std::size_t named = 0;
  for (const auto& [why, names] : names_by_problem) {
    if (named++ < kNamedProblems) add_to_list(text, cat(printable(names, 200), ": ", why), ". ");
  }
  return named > kNamedProblems ? cat(text, ". And ", named - kNamedProblems, " more") : text;
}

std::string Path::findings() const {
  const std::string lost = problems();
  const std::lock_guard lock(mutex_);
  std::string working;
  for (const auto& [name, problem] : problems_by_rail_) {
    if (problem.empty()) working += cat(working.empty() ? " on " : ", ", name);
  }
  const bool detours = working.empty() && !lost.empty() && !required_;
  return cat(detours ? "TCP until RDMA works again" : "RDMA", working, lost.empty() ? "" : ". Lost: ", lost);
}

}  // namespace towline::verbs
