#include "base/heap_reserve.h"

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <mutex>
#include <new>

#include "base/error.h"
#include "base/safeguard.h"

namespace towline {
namespace {

// What malloc asks of the kernel when its heap cannot grow in place, with room to spare.
constexpr std::size_t kSliceBytes = 2 * kMiB;

// They are never touched. So they take no memory, but count against each limit that makes malloc fail.
std::array<std::atomic<void*>, 8> slices;
std::atomic<bool> is_reserve_whole = true;
std::atomic<std::new_handler> hosts_new_handler = nullptr;

// The first use of a thread_local in a library may allocate, and aborts if it cannot.
const pthread_key_t kMayDraw = [] {  // NOLINT(cert-err58-cpp)
  pthread_key_t key{};
  ::pthread_key_create(&key, nullptr);
  return key;
}();

bool refill_reserve() {
  is_reserve_whole = true;
  for (std::atomic<void*>& slice : slices) {
    if (slice != nullptr) continue;
    void* made = ::mmap(nullptr, kSliceBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED) return is_reserve_whole = false;
    if (void* twin = slice.exchange(made)) ::munmap(twin, kSliceBytes);
  }
  return true;
}

bool give_up_a_slice() {
  for (std::atomic<void*>& slice : slices) {
    if (void* held = slice.exchange(nullptr)) {
      ::munmap(held, kSliceBytes);
      is_reserve_whole = false;
      return true;
    }
  }
  return false;
}

// `new` tries again each time that this returns.
void on_no_memory() {
  if (::pthread_getspecific(kMayDraw) != nullptr) {
    if (give_up_a_slice()) return;
    refill_reserve();  // The block is larger than the reserve, which is still needed for the small ones.
  }
  const std::new_handler hosts = hosts_new_handler;
  if (hosts == nullptr) throw std::bad_alloc();
  hosts();
}

}  // namespace

void keep_heap_reserve() {
  static std::once_flag once;
  std::call_once(once, [] {
    refill_reserve();
    if (!TOWLINE_WITHOUT(heap_reserve)) hosts_new_handler = std::set_new_handler(on_no_memory);
  });
}

void check_heap_reserve() {
  if (is_reserve_whole.load(std::memory_order_relaxed) || refill_reserve()) return;
  fail(Code::kUnavailable, Reason::kOutOfResources, "out of resources: the process has almost no memory left",
       hint("free some, or raise its limit (ulimit -v or -d)"));
}

ReserveScope::ReserveScope(bool may_draw) : outer_(::pthread_getspecific(kMayDraw)) {
  ::pthread_setspecific(kMayDraw, may_draw ? this : nullptr);
}

ReserveScope::~ReserveScope() { ::pthread_setspecific(kMayDraw, outer_); }

}  // namespace towline
