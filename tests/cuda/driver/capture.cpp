#include "capture.h"

#include <utility>

namespace test_cuda {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Capture* implicit_capture(const Stream& stream) {
  if (!stream.is_legacy) return nullptr;
  for (const Stream* other : all_streams()) {
    if (other->context == stream.context && other->is_blocking && other->capture) return other->capture.get();
  }
  return nullptr;
}

}  // namespace

void invalidate(Capture& capture, std::string_view mistake) {
  capture.is_valid = false;
  reject(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, mistake);
}

void forbid_during_capture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const Stream* stream : all_streams()) {
    Capture* capture = stream->capture.get();
    if (capture == nullptr || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (capture->thread == std::this_thread::get_id() ||
        (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)) {
      invalidate(*capture, "the thread's capture mode forbids this while a graph is captured");
    }
  }
}

void forbid_implicit_capture(const Stream& stream) {
  if (Capture* capture = implicit_capture(stream)) {
    invalidate(*capture, "the legacy stream is used while a blocking stream is capturing");
  }
}

}  // namespace test_cuda

using namespace test_cuda;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call([&] {
    Stream& stream = stream_of(handle);
    require(!stream.is_legacy && !stream.capture, "the stream cannot begin a capture");
    stream.capture = std::make_shared<Capture>(Capture{&stream, mode, std::this_thread::get_id()});
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call([&] {
    const Stream& origin = stream_of(handle);
    const std::shared_ptr<Capture> capture = origin.capture;
    require(capture && capture->origin == &origin, "the stream has begun no capture");
    for (Stream* stream : all_streams()) {
      if (stream->capture == capture) stream->capture.reset();
    }
    if (!capture->is_valid) fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = new_handle<CUgraph>();
  });
}

CUresult cuGraphDestroy(CUgraph /*graph*/) {
  return call([] {});
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call([&] {
    current();
    const Stream& stream = stream_of(handle);
    if (implicit_capture(stream) != nullptr) fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream.capture) {
      *status =
          stream.capture->is_valid ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    }
  });
}
