#include "net/resolver.h"

#include "base/threads.h"

namespace towline::net {

void Resolver::ask(const std::string& host, std::uint64_t asker) {
  lookups_[host].answer.askers.push_back(asker);
  wake_();
}

std::vector<Resolver::Answer> Resolver::take_answers() {
  std::vector<Answer> answers;
  for (auto entry = lookups_.begin(); entry != lookups_.end();) {
    Answer& answer = entry->second.answer;
    bool is_done = true;
    answer.error = attempt([&] { is_done = advance(entry->first, entry->second); });
    if (is_done) answers.push_back(std::move(answer));
    entry = is_done ? lookups_.erase(entry) : std::next(entry);
  }
  // The threads that have ended may be for lookups that the loop had passed.
  if (!answers.empty() && !lookups_.empty()) wake_();
  return answers;
}

bool Resolver::advance(const std::string& host, Lookup& lookup) {
  constexpr std::size_t kMostThreads = 16;
  if (!lookup.result.valid() && threads_ < kMostThreads) {
    const auto task = std::make_shared<std::packaged_task<std::vector<SocketAddress>()>>(
        [host] { return SocketAddress::resolve({host}); });
    lookup.result = task->get_future();
    Threads().spawn("towline-lookup", [task, wake = wake_] {
      (*task)();
      wake();
    });
    ++threads_;
  }
  if (!lookup.result.valid() || lookup.result.wait_for(Duration::zero()) != std::future_status::ready)
    return false;
  --threads_;
  lookup.answer.addresses = lookup.result.get();
  return true;
}

}  // namespace towline::net
