#include "rules.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>

#include "knobs.h"

namespace test_cuda {
namespace {

/// It has no text unless the caller made a mistake.
struct Failure : std::runtime_error {
  Failure(CUresult code, std::string_view mistake) : std::runtime_error(std::string(mistake)), result(code) {}
  CUresult result;
};

std::atomic<bool> started = false;
std::atomic<bool> forked = false;
std::array<Context, kGpus> contexts{{{.device = 0}, {.device = 1}}};

void report(std::string_view where, std::string_view mistake) {
  const std::string line = std::string(where).append(": ").append(mistake).append("\n");
  if (const char* file = ::secure_getenv("TEST_CUDA_MISTAKES")) {
    std::ofstream(file, std::ios::app) << line;
  } else {
    std::cerr << line;
  }
}

}  // namespace

void fail(CUresult result) { throw Failure(result, {}); }
void reject(CUresult result, std::string_view mistake) { throw Failure(result, mistake); }

CUresult outcome(const std::function<void()>& body, std::string_view where) {
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    if (*failure.what() != '\0') report(where, failure.what());
    return failure.result;
  }
}

CUresult call(const std::function<void()>& body, std::source_location at) {
  return outcome(
      [&] {
        require(!forked, "called in a forked child", CUDA_ERROR_NOT_INITIALIZED);
        require(started, "called before cuInit", CUDA_ERROR_NOT_INITIALIZED);
        const std::lock_guard lock(mutex());
        ++knobs.calls;
        body();
      },
      at.function_name());
}

CUresult start() {
  if (forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (!started.exchange(true)) ::pthread_atfork(nullptr, nullptr, [] { forked = true; });
  knobs.started = 1;
  return CUDA_SUCCESS;
}

bool is_started() { return started && !forked; }

std::mutex& mutex() { return lasting<std::mutex>(); }
std::condition_variable_any& changed() { return lasting<std::condition_variable_any>(); }

Context& context_of(CUdevice device) {
  require(device >= 0 && device < kGpus, "no such device", CUDA_ERROR_INVALID_DEVICE);
  return contexts[static_cast<std::size_t>(device)];
}

Context& context_of(CUcontext handle) {
  for (Context& context : contexts) {
    if (context.is_active && handle_of(context) == handle) return context;
  }
  reject(CUDA_ERROR_INVALID_CONTEXT, "no such context");
}

std::vector<Context*>& context_stack() {
  // Never destroyed, as other destructors of the thread may still call the driver.
  thread_local auto* const stack = new std::vector<Context*>;
  return *stack;
}

Context& current() {
  require(!context_stack().empty(), "the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
  Context& context = *context_stack().back();
  if (context.fault != CUDA_SUCCESS) fail(context.fault);
  return context;
}

}  // namespace test_cuda
