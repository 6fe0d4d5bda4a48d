// towline_sim COUNT [FIRST] runs that many seeds. towline_sim --replay SEED prints each step of one.
#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <iomanip>
#include <ranges>

#include "world.h"

namespace towline::sim {
namespace {

// A run of this many seeds that misses any of these has stopped testing what it is meant to.
constexpr std::uint64_t kEnoughSeeds = 2000;
constexpr std::string_view kExpected =
    "get: done|get: Timeout|get: Cancelled|get: Expired|get: NotFound|get: PeerLost|get: PoolFull|"
    "get: Refused|put: done|put: Expired|push: done|push: PoolFull|push: Cancelled|push: PeerLost|"
    "take: done|keep: done|cancel: done|read: done|write: done|write: Timeout|write: PeerLost|"
    "write: InvalidArgument|unregister: done|a lookup found its content|a write's permit lapsed|"
    "a thread outlasted its fence|a transfer fell back|a push was shared|a slot had several extents|"
    "a repeat was summed|a checksum was compared|a take had an item that was given back|"
    "a get had an item that was given back|a push reached several ranks|an item was read while it grew|"
    "a prepared list was used|a note followed a read|a note followed a write|a call waited for its stream|"
    "work spilled into a later turn|content was evicted|a quick probe passed|a slow probe passed|"
    "a poll passed with an item too large for the pool|a crowd's call passed|a node closed|"
    "stream: done|stream: Cancelled|stream: PeerLost|stream: Expired|append: Timeout|next: Cancelled|next: "
    "PeerLost|"
    "a stream was read to its end|a chunk was given back|a chunk was read without an operation|"
    "a push was passed on while it landed|a hop was bypassed|a rank sampled its sender";

std::string last_words;  // NOLINT(bugprone-throwing-static-initialization)

void on_crash(int signal) {
  std::ignore = ::write(STDERR_FILENO, last_words.data(), last_words.size());
  std::ignore = std::raise(signal);
}

struct Run {
  std::uint64_t steps = 0;
  std::uint64_t fingerprint = 0;
  std::string failure{};
};

Run run(std::uint64_t seed, Sightings& sightings, bool traces) {
  last_words = "seed " + std::to_string(seed) + " crashed\n";
  broken_rule.clear();
  auto world = std::make_unique<World>(seed, sightings, traces);
  const Schedule& schedule = world->schedule();
  try {
    world->run();
  } catch (const std::exception& error) {
    std::ignore = world.release();  // Its nodes are in no state to be taken down.
    return {schedule.steps(), schedule.fingerprint(), error.what()};
  }
  return {schedule.steps(), schedule.fingerprint()};
}

int run_all(std::uint64_t first, std::uint64_t count, bool traces) {
  constexpr std::uint64_t kMostFailures = 10;
  Sightings sightings;
  std::uint64_t steps = 0;
  std::uint64_t failures = 0;
  std::uint64_t done = 0;
  for (; done < count && failures < kMostFailures; ++done) {
    const std::uint64_t seed = first + done;
    Run result = run(seed, sightings, traces);
    steps += result.steps;
    if (Sightings again; done % 100 == 1 && run(seed, again, false).fingerprint != result.fingerprint) {
      result.failure = "it does not replay exactly";
    }
    if (result.failure.empty()) continue;
    ++failures;
    std::cout << "seed " << seed << ", step " << result.steps << ": " << result.failure << '\n' << std::flush;
  }
  for (const auto part : std::views::split(kExpected, '|')) {
    const std::string_view expected(part.begin(), part.end());
    if (done < kEnoughSeeds || sightings.contains(expected)) continue;
    ++failures;
    std::cout << "never seen: " << expected << '\n';
  }
  if (failures == 0 && !traces) {
    for (const auto& [what, times] : sightings) std::cout << std::setw(10) << times << "  " << what << '\n';
  }
  std::cout << done << " seeds from " << first << ", " << steps << " steps, " << failures << " failures\n";
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace towline::sim

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape)
  using namespace towline;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  ::mallopt(M_TRIM_THRESHOLD, 64 * kMiB);  // Or each seed would fault its memory in again.
  struct sigaction action{};
  action.sa_handler = sim::on_crash;
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (const int signal : {SIGSEGV, SIGABRT}) ::sigaction(signal, &action, nullptr);

  const std::string_view first = count > 1 ? words[1] : "";
  const auto second = count > 2 ? to_integer(words[2]) : std::optional<std::uint64_t>(0);
  if (count == 3 && first == "--replay" && second) return sim::run_all(*second, 1, true);
  if (const auto seeds = to_integer(first); count <= 3 && seeds && second)
    return sim::run_all(*second, *seeds, false);
  std::cerr << "usage: towline_sim COUNT [FIRST], or towline_sim --replay SEED\n";
  return 2;
}
