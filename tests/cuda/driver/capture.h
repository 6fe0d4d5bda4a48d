// Graph capture, as far as other code can disturb it. All of this needs the lock.
#pragma once

#include <thread>

#include "streams.h"

namespace test_cuda {

struct Capture {
  const Stream* origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread{};
  bool is_valid = true;
};

/// Rejects the call, and ruins the capture.
[[noreturn]] void invalidate(Capture& capture, std::string_view mistake);
/// For the calls that cuda.h terms "potentially unsafe".
void forbid_during_capture();
/// The legacy stream is unusable while a stream that it would wait for is capturing.
void forbid_implicit_capture(const Stream& stream);

}  // namespace test_cuda
