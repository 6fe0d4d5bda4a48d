#include <map>
#include <mutex>

#include "memory/cuda/api.h"

namespace towline::cuda {
namespace {

// Producers that are slower than this many others then share a stream, and so wait for each other.
constexpr std::size_t kMostSpareStreams = 32;
constexpr std::size_t kMostSpareEvents = 64;

// Needs a scope of the stream's context.
bool is_in_capture(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = api().cuStreamIsCapturing(stream, &status);
  // The default stream answers so while a stream that it would wait for is capturing.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check(result, "cannot use the tensor's stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

class RecordedEvent final : public Event {
 public:
  explicit RecordedEvent(std::shared_ptr<CUevent_st> event) : event_(std::move(event)) {}

  bool has_fired() const override {
    const Scope scope(nullptr);
    const CUresult result = api().cuEventQuery(event_.get());
    if (result != CUDA_ERROR_NOT_READY) check(result, "earlier work on the GPU failed");
    return result == CUDA_SUCCESS;
  }

 private:
  std::shared_ptr<CUevent_st> event_;
};

class LoadedStreams final : public CallerStreams {
 public:
  explicit LoadedStreams(Devices& devices) : devices_(devices) {}

  bool is_capturing(Stream stream) override {
    CUcontext owner = devices_.context_of(stream);
    if (owner == nullptr) return false;
    const Scope scope(owner, Scope::kSafeInCapture);
    return is_in_capture(handle_of(stream));
  }

  std::unique_ptr<Event> record(Stream stream) override {
    CUcontext owner = devices_.context_of(stream);
    if (owner == nullptr) return nullptr;
    const Scope scope(owner, Scope::kSafeInCapture);
    // The legacy stream never captures, but using it would ruin the capture of a stream that it waits for.
    // Any other may begin one at any moment, and an event that it has captured must not be queried.
    const bool is_legacy = stream.handle < Stream::kPerThread;
    if (!is_legacy || !is_in_capture(handle_of(stream))) {
      std::shared_ptr<CUevent_st> event = borrow_event(owner);
      check(api().cuEventRecord(event.get(), handle_of(stream)),
            "cannot record an event on the tensor's stream");
      if (is_legacy || !is_in_capture(handle_of(stream)))
        return std::make_unique<RecordedEvent>(std::move(event));
    }
    fail(Code::kInvalidArgument,
         "a tensor's stream is capturing a CUDA graph, and a transfer cannot be part of one");
  }

  std::uintptr_t spare_stream(int device) override {
    const Scope scope(devices_.context(device));
    const std::lock_guard lock(choosing_);
    auto& [streams, next] = spare_streams_[device];
    // A producer may have drawn one into its graph capture, which even a query would ruin.
    CUstream busy = nullptr;
    for (std::size_t tried = 0; tried < streams.size(); ++tried) {
      CUstream stream = streams[next++ % streams.size()];
      if (is_in_capture(stream)) continue;
      if (api().cuStreamQuery(stream) == CUDA_SUCCESS) return reinterpret_cast<std::uintptr_t>(stream);
      busy = stream;
    }
    ++next;
    const bool shares = busy != nullptr && streams.size() >= kMostSpareStreams;
    return reinterpret_cast<std::uintptr_t>(shares ? busy : streams.emplace_back(create_stream()));
  }

 private:
  std::shared_ptr<CUevent_st> borrow_event(CUcontext context) {
    std::unique_lock lock(mutex_);
    const auto spare = spare_events_.extract(context);
    lock.unlock();
    CUevent event = spare ? spare.mapped() : nullptr;
    if (!spare) check(api().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "cannot create a CUDA event");
    return {event, [this, context, generation = fork_generation()](CUevent same) {
              if (generation == fork_generation()) attempt([&] { give_back(context, same); });
            }};
  }

  void give_back(CUcontext context, CUevent event) {
    std::unique_lock lock(mutex_);
    if (spare_events_.size() < kMostSpareEvents) return void(spare_events_.emplace(context, event));
    lock.unlock();
    const Scope scope(context);
    api().cuEventDestroy(event);
  }

  Devices& devices_;
  std::mutex mutex_;
  std::multimap<CUcontext, CUevent> spare_events_;
  std::mutex choosing_;
  /// By GPU, with the one to try next.
  std::map<int, std::pair<std::vector<CUstream>, std::size_t>> spare_streams_;
};

}  // namespace

std::unique_ptr<CallerStreams> load_streams(Devices& devices) {
  return std::make_unique<LoadedStreams>(devices);
}

}  // namespace towline::cuda
