#include "transport/verbs/path.h"

namespace towline::verbs {
namespace {

// Eight NICs at each end can fail in 64 ways.
constexpr std::size_t kNamedProblems = 3;

}  // namespace

void Path::note_rail(const std::string& name, const std::string& problem) {
  std::unique_lock lock(mutex_);
  const auto [known, is_new] = problems_by_rail_.try_emplace(name);
  const bool has_worked = std::exchange(known->second, problem).empty() && !is_new;
  lock.unlock();
  if (has_worked && !problem.empty())
    fabric_->warn(cat("RDMA from ", peer_, " has lost ", name, ": ", problem));
}

void Path::note_staging(const std::string& problem) {
  std::unique_lock lock(mutex_);
  const bool is_news = std::exchange(staging_problem_, problem).empty() && !problem.empty();
  lock.unlock();
  if (is_news) fabric_->warn(cat("RDMA from ", peer_, " lacks a buffer: ", problem));
}

std::string Path::problems() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, std::string> names_by_problem;
  for (const auto& [name, problem] : problems_by_rail_) {
    if (problem.empty()) continue;
    std::string& names = names_by_problem[problem];
    names += cat(names.empty() ? "" : ", ", name);
  }
  std::string text = staging_problem_.empty() ? "" : "staging: " + staging_problem_;
  std::size_t named = 0;
  for (const auto& [why, names] : names_by_problem) {
    if (named++ < kNamedProblems) text += cat(text.empty() ? "" : ". ", printable(names, 200), ": ", why);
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
