#include <map>

#include "capture.h"

using namespace test_cuda;

namespace {

struct Event {
  Context* context = nullptr;
  /// Null until it is recorded, and if that was in a capture.
  std::shared_ptr<Work> marker{};
  std::weak_ptr<Capture> capture{};
};

using Events = std::map<CUevent, Event>;

Event& event_of(CUevent handle) {
  const auto found = lasting<Events>().find(handle);
  require(found != lasting<Events>().end(), "no such event", CUDA_ERROR_INVALID_HANDLE);
  return found->second;
}

}  // namespace

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  return call([&] {
    Context& context = current();
    if (knobs.refuse_events != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
    *handle = new_handle<CUevent>();
    lasting<Events>()[*handle] = {.context = &context};
    ++knobs.events;
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return call([&] {
    current();
    event_of(handle);
    lasting<Events>().erase(handle);
    --knobs.events;
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return call([&] {
    current();
    if (knobs.refuse_events != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
    Event& event = event_of(handle);
    Stream& stream = stream_of(stream_handle);
    require(event.context == stream.context, "the event and the stream are of two contexts",
            CUDA_ERROR_INVALID_HANDLE);
    event.marker = enqueue(stream, {});
    event.capture = stream.capture;
  });
}

CUresult cuEventQuery(CUevent handle) {
  bool has_fired = false;
  const CUresult result = call([&] {
    ++knobs.polls;
    const Event& event = event_of(handle);
    forbid_during_capture();
    if (const auto capture = event.capture.lock())
      invalidate(*capture, "the event was recorded in a capture");
    if (event.context->fault != CUDA_SUCCESS) fail(event.context->fault);
    has_fired = !event.marker || event.marker->is_done;
  });
  return result != CUDA_SUCCESS || has_fired ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned /*flags*/) {
  return call([&] {
    current();
    const Event& event = event_of(handle);
    Stream& stream = stream_of(stream_handle);
    if (const auto capture = event.capture.lock()) {
      if (stream.is_legacy) invalidate(*capture, "the legacy stream cannot join a capture");
      stream.capture = capture;
    } else if (event.marker) {
      if (stream.capture)
        invalidate(*stream.capture, "a capturing stream waits for work outside its capture");
      enqueue(stream, {.after = {event.marker}});
    }
  });
}
