#include "transport/rdma/path.h"

#include <algorithm>

namespace towline::rdma {
namespace {

// Eight NICs at each end can fail in 64 ways.
constexpr std::size_t kNamedProblems = 3;
constexpr Duration kLeastPenalty = std::chrono::seconds(1);
constexpr Duration kMostPenalty = std::chrono::seconds(30);

Duration doubled(Duration penalty) { return std::clamp(2 * penalty, kLeastPenalty, kMostPenalty); }

}  // namespace

void Path::on_probed(const Rail& rail) {
  const std::lock_guard lock(mutex_);
  Record& record = records_[Losses::place_of(rail)];
  record.name = rail.name;
  record.problem.clear();
}

void Path::on_carried(const Rail& rail) {
  const std::lock_guard lock(mutex_);
  records_.at(Losses::place_of(rail)).penalty = {};
}

// The lanes find one failure each, and it counts once.
void Path::on_lost(const Rail& rail, const std::string& why) {
  std::unique_lock lock(mutex_);
  Record& record = records_[Losses::place_of(rail)];
  const bool is_news = record.problem.empty();
  const bool has_worked = is_news && !record.name.empty();
  if (is_news) record.penalty = doubled(record.penalty);
  record = {rail.name, why, record.penalty, Clock::now() + record.penalty};
  lock.unlock();
  if (has_worked) fabric_->warn(cat("RDMA from ", peer_, " has lost ", rail.name, ": ", why));
}

Path::Losses Path::losses() const {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  Losses found;
  for (const auto& [place, record] : records_) {
    found.lost[place] = !record.problem.empty();
    found.due[place] = !record.problem.empty() && record.retry_at <= now;
  }
  return found;
}

bool Path::take_turn(const Rail& rail) {
  const std::lock_guard lock(mutex_);
  const auto found = records_.find(Losses::place_of(rail));
  if (found == records_.end() || found->second.problem.empty()) return true;
  Record& record = found->second;
  if (record.retry_at > Clock::now()) return false;
  record.penalty = doubled(record.penalty);
  record.retry_at = Clock::now() + record.penalty;
  return true;
}

void Path::set_buffer_problem(const std::string& why) {
  std::unique_lock lock(mutex_);
  const bool is_news = std::exchange(buffer_problem_, why).empty() && !why.empty();
  lock.unlock();
  if (is_news) fabric_->warn(cat("RDMA from ", peer_, " lacks a buffer: ", why));
}

std::string Path::problems() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, std::string> names_by_problem;
  for (const auto& [place, record] : records_) {
    if (record.problem.empty()) continue;
    std::string& names = names_by_problem[record.problem];
    names += cat(names.empty() ? "" : ", ", record.name);
  }
  std::string text = buffer_problem_.empty() ? "" : "staging: " + buffer_problem_;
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
  for (const auto& [place, record] : records_) {
    if (record.problem.empty()) working += cat(working.empty() ? " on " : ", ", record.name);
  }
  const bool detours = working.empty() && !lost.empty() && !required_;
  return cat(detours ? "TCP until RDMA works again" : "RDMA", working, lost.empty() ? "" : ". Lost: ", lost);
}

}  // namespace towline::rdma
