#include "memory/copy_guard.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <thread>

#include "base/signals.h"
#include "base/threads.h"
#include "memory/checksum.h"
#include "memory/copy.h"
#include "support.h"

namespace towline {
namespace {

constexpr Duration kShortPermit = std::chrono::milliseconds(30);

Reason reason_of(const Outcome& outcome) { return outcome ? outcome->reason() : Reason::kOther; }

// Stands for a copy that is stalled: only the guard can end it in less than seconds.
bool is_stopped_in_time(Duration permit = kShortPermit) {
  const Time deadline = Clock::now() + permit;
  const auto stall = [deadline] {
    while (Clock::now() < deadline + std::chrono::seconds(2)) {
    }
  };
  return reason_of(attempt([&] { run_guarded(deadline, stall); })) == Reason::kPermitLapsed &&
         Clock::now() >= deadline;
}

class CopyGuardAlarm : public testing::Test {
#ifdef __SANITIZE_THREAD__
  void SetUp() override { GTEST_SKIP() << "ThreadSanitizer holds a timer's signal back"; }
#endif
};

TEST_F(CopyGuardAlarm, StopsEachCopyAtItsOwnDeadline) {
  Threads threads;
  threads.spawn("test", [] {
    run_guarded(Clock::now() + std::chrono::hours(1), [] {});
    EXPECT_TRUE(is_stopped_in_time());
    // The timer of this one runs on into the next.
    attempt([] { run_guarded(Clock::now() + std::chrono::milliseconds(3), [] {}); });
    EXPECT_TRUE(is_stopped_in_time());
  });
  threads.join(kNever);
}

TEST_F(CopyGuardAlarm, LeavesACallersThreadAsItWas) {
  std::thread([] {
    run_guarded(Clock::now() + 10 * kShortPermit, [] {});
    EXPECT_EQ(::poll(nullptr, 0, 400), 0);
    mask_signals(SIG_BLOCK, {SIGURG});
    std::fesetround(FE_UPWARD);
    EXPECT_TRUE(is_stopped_in_time());
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    EXPECT_TRUE(mask_signals(SIG_BLOCK, {SIGURG}));
  }).join();
}

TEST_F(CopyGuardAlarm, WorksInAForkedChild) {
  ASSERT_TRUE(is_stopped_in_time());
  const pid_t child = ::fork();
  if (child == 0) ::_exit(is_stopped_in_time() ? 0 : 1);
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(CopyGuard, EveryKindOfCopyHeedsItsDeadlineAndSurvivesLostMemory) {
  constexpr std::uint64_t kMapped = 20 * kMiB;
  guard_copies();
  void* const mapping = ::mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto base = reinterpret_cast<std::uint64_t>(mapping);
  std::vector<char> buffer = pattern(kMapped / 2);
  // Short, cached, streamed, fine and paged.
  for (const Segment& segment : {Segment{base, 100, {}}, Segment{base, kMiB, {}}, Segment{base, 9 * kMiB, {}},
                                 Segment{base, 4, {{4096, 8}}}, Segment{base, 4096, {{2100, 8192}}}}) {
    const Layout layout({segment});
    const Range all{0, layout.size()};
    const Layout flat = Layout::of_pieces({{reinterpret_cast<std::uint64_t>(buffer.data()), all.length}});
    SCOPED_TRACE(all.length);
    EXPECT_EQ(reason_of(attempt([&] { scatter(buffer.data(), layout, all, Clock::now()); })),
              Reason::kPermitLapsed);
    EXPECT_EQ(reason_of(attempt([&] { copy(flat, layout, all, Clock::now()); })), Reason::kPermitLapsed);
    EXPECT_EQ(packed(layout), std::string(all.length, '\0'));

    void* const last_page = reinterpret_cast<void*>((layout.extents()[0].end() - 1) & -::getpagesize());
    ASSERT_EQ(::mprotect(last_page, 1, PROT_NONE), 0);
    EXPECT_EQ(reason_of(attempt([&] { scatter(buffer.data(), layout, all); })), Reason::kMemoryGone);
    EXPECT_EQ(reason_of(attempt([&] { gather(layout, all, buffer.data()); })), Reason::kMemoryGone);
    EXPECT_EQ(reason_of(attempt([&] { copy(flat, layout, all); })), Reason::kMemoryGone);
    EXPECT_EQ(reason_of(attempt([&] { copy(layout, flat, all); })), Reason::kMemoryGone);
    EXPECT_EQ(reason_of(attempt([&] { Checksum::of(layout); })), Reason::kMemoryGone);
    ::mprotect(last_page, 1, PROT_READ | PROT_WRITE);
    ::madvise(mapping, kMapped, MADV_DONTNEED);
  }
  ::munmap(mapping, kMapped);
}

}  // namespace
}  // namespace towline
