#include "base/heap_reserve.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>
#include <span>

#include "base/error.h"
#include "base/safeguard.h"

namespace towline {
namespace {

constexpr std::size_t kSliceBytes = 512 * kKiB;

// They are never touched, so they take almost no memory. They come from malloc and not from the kernel, as
// malloc may keep all the address space once the shortage is over.
std::array<std::atomic<void*>, 32> slices;
std::atomic<bool> is_reserve_whole = true;
std::atomic<std::new_handler> hosts_new_handler = nullptr;

// The first use of a thread_local in a library may allocate, and aborts if it cannot.
pthread_key_t scope_key() {
  static const pthread_key_t kKey = [] {
    pthread_key_t key{};
    ::pthread_key_create(&key, nullptr);
    return key;
  }();
  return kKey;
}

bool refill_reserve() {
  is_reserve_whole = true;
  for (std::atomic<void*>& slice : slices) {
    if (slice != nullptr) continue;
    void* made = std::malloc(kSliceBytes);
    if (made == nullptr) return is_reserve_whole = false;
    std::free(slice.exchange(made));
  }
  return true;
}

bool give_up_a_slice(std::size_t among) {
  for (std::atomic<void*>& slice : std::span(slices).first(among)) {
    if (void* held = slice.exchange(nullptr)) {
      std::free(held);
      is_reserve_whole = false;
      return true;
    }
  }
  return false;
}

// `new` tries again each time that this returns. Half of the reserve is open to code that has no scope, as
// nanobind allocates in functions that must not throw, before and after each call.
void on_no_memory() {
  const auto* scope = static_cast<const ReserveScope*>(::pthread_getspecific(scope_key()));
  if (scope == nullptr || scope->may_draw()) {
    if (give_up_a_slice(scope != nullptr ? slices.size() : slices.size() / 2)) return;
    refill_reserve();  // The block is larger than that, which is still needed for the small ones.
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

ReserveScope::ReserveScope(bool may_draw) : outer_(::pthread_getspecific(scope_key())), may_draw_(may_draw) {
  ::pthread_setspecific(scope_key(), this);
}

ReserveScope::~ReserveScope() { ::pthread_setspecific(scope_key(), outer_); }

}  // namespace towline
