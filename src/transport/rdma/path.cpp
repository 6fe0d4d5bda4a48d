#include "transport/rdma/path.h"

namespace towline::rdma {
namespace {

// Eight NICs at each end can fail in 64 ways.
constexpr std::size_t kNamedProblems = 3;

}  // namespace

void Path::works(const std::string& way) {
  const std::lock_guard lock(mutex_);
  ways_[way].clear();
}

void Path::fails(const std::string& way, const std::string& why) {
  std::unique_lock lock(mutex_);
  const bool has_worked = ways_.contains(way) && ways_.at(way).empty();
  ways_[way] = why;
  lock.unlock();
  if (has_worked) fabric_->warn(cat("RDMA from ", peer_, " has lost ", way, ": ", why));
}

void Path::set_staging_problem(const std::string& why) {
  std::unique_lock lock(mutex_);
  const bool is_news = std::exchange(staging_problem_, why).empty() && !why.empty();
  lock.unlock();
  if (is_news) fabric_->warn(cat("RDMA from ", peer_, " cannot stage: ", why));
}

std::string Path::problems() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, std::string> ways_by_problem;
  for (const auto& [way, why] : ways_) {
    if (!why.empty()) ways_by_problem[why] += cat(ways_by_problem[why].empty() ? "" : ", ", way);
  }
  std::string text = staging_problem_.empty() ? "" : "staging: " + staging_problem_;
  std::size_t named = 0;
  for (const auto& [why, ways] : ways_by_problem) {
    if (named++ < kNamedProblems) text += cat(text.empty() ? "" : ". ", ways, ": ", why);
  }
  return named > kNamedProblems ? cat(text, ". And ", named - kNamedProblems, " more") : text;
}

std::string Path::findings() const {
  const std::string lost = problems();
  const std::lock_guard lock(mutex_);
  std::string working;
  for (const auto& [way, why] : ways_) {
    if (why.empty()) working += cat(working.empty() ? " on " : ", ", way);
  }
  const bool detours = working.empty() && !lost.empty() && !required_;
  return cat(detours ? "TCP until RDMA works again" : "RDMA", working, lost.empty() ? "" : ". Lost: ", lost);
}

}  // namespace towline::rdma
