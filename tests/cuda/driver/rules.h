// What every entry point shares: one lock, the contexts, and the rules that cuda.h sets for all calls.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <bit>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <source_location>
#include <string_view>
#include <vector>

namespace test_cuda {

constexpr int kGpus = 2;

/// The primary context of a GPU. There are no others.
struct Context {
  int device = 0;
  bool is_active = false;
  /// Once set, all work in the context fails so.
  CUresult fault = CUDA_SUCCESS;
};

/// Ends a call that may fail in a correct program.
[[noreturn]] void fail(CUresult result);
/// Ends a call that no correct program makes. As callers may ignore the result, the mistake is also appended
/// to the file that TEST_CUDA_MISTAKES names, or else to the standard error.
[[noreturn]] void reject(CUresult result, std::string_view mistake);
inline void require(bool rule, std::string_view mistake, CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (!rule) reject(result, mistake);
}

/// Runs `body`, and returns how it failed.
CUresult outcome(const std::function<void()>& body, std::string_view where);
/// The same for the body of an entry point, under the lock.
CUresult call(const std::function<void()>& body, std::source_location at = std::source_location::current());

CUresult start();
bool is_started();

/// All state is under this lock, and all waits are on this condition.
std::mutex& mutex();
std::condition_variable_any& changed();

Context& context_of(CUdevice device);
Context& context_of(CUcontext handle);
inline CUcontext handle_of(Context& context) { return reinterpret_cast<CUcontext>(&context); }
std::vector<Context*>& context_stack();
/// This thread's context, which must exist. Fails with its fault.
Context& current();

/// A state that is never destroyed, as threads run on while the process exits.
template <class State>
State& lasting() {
  static auto* const state = new State;
  return *state;
}

/// Handles are never reused, so a stale one is noticed.
template <class Handle>
Handle new_handle() {
  static std::uintptr_t last = 0x1000;
  return std::bit_cast<Handle>(last += 16);
}

}  // namespace test_cuda
