#include "streams.h"

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "capture.h"

namespace test_cuda {
namespace {

using namespace std::chrono_literals;

constexpr auto kLateness = 300us;
// Only a test that holds a stream back makes a wait for the whole GPU last this long.
constexpr auto kDeadlock = 20s;
constexpr int kGreatestPriority = -5;

struct Streams {
  std::map<CUstream, std::shared_ptr<Stream>> named;
  std::array<std::shared_ptr<Stream>, kGpus> legacy;
  std::map<std::pair<int, std::thread::id>, std::shared_ptr<Stream>> per_thread;
  std::vector<std::weak_ptr<Stream>> all;
  std::array<std::size_t, kGpus> made{};
  /// By GPU and hardware queue.
  std::map<std::pair<int, std::size_t>, std::shared_ptr<Work>> last_work;
};

std::shared_ptr<Stream> create(Context& context) {
  auto stream = std::make_shared<Stream>();
  stream->context = &context;
  stream->number = lasting<Streams>().made.at(static_cast<std::size_t>(context.device))++;
  std::erase_if(lasting<Streams>().all, [](const auto& each) { return each.expired(); });
  lasting<Streams>().all.push_back(stream);
  return stream;
}

bool are_done(const std::vector<std::shared_ptr<Work>>& works) {
  return std::ranges::all_of(works, &Work::is_done);
}

// Streams take turns at so many queues, which start their work in order. Zero gives each its own.
std::size_t hardware_queues() {
  if (::secure_getenv("TEST_CUDA_OWN_QUEUES") != nullptr) return 0;
  const char* setting = ::secure_getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return setting != nullptr ? std::stoul(setting) : 8;
}

// With the kernel, a copy only brings its plan.
CUresult perform(const Work& work, bool is_watched) {
  std::this_thread::sleep_until(work.due);
  if (is_watched && knobs.fault != 0) return static_cast<CUresult>(knobs.fault.load());
  if (is_watched && !work.signal && knobs.no_compiler != 0) stall_while_hung();
  return work.run ? outcome(work.run, "work on a stream") : CUDA_SUCCESS;
}

// A stream has a thread for as long as it has work.
void drain(const std::shared_ptr<Stream>& stream) {
  std::unique_lock lock(mutex());
  CUresult& fault = stream->context->fault;
  while (!stream->queue.empty()) {
    Work& work = *stream->queue.front();
    const bool is_watched = stream->is_watched && work.counter != nullptr;
    changed().wait(lock, [&] {
      return are_done(work.after) && (!work.behind || work.behind->has_left_its_queue) &&
             !(is_watched && knobs.busy != 0);
    });
    work.has_left_its_queue = !work.keeps_its_queue;
    changed().notify_all();
    const bool runs = fault == CUDA_SUCCESS;
    lock.unlock();
    const CUresult result = runs ? perform(work, is_watched) : CUDA_SUCCESS;
    if (is_watched) --knobs.unfinished;
    if (runs && result == CUDA_SUCCESS && work.signal) work.signal();
    lock.lock();
    if (fault == CUDA_SUCCESS) fault = result;
    work = {.has_left_its_queue = true, .is_done = true};
    stream->queue.pop_front();
    changed().notify_all();
  }
}

// The last work of `stream`, and of the streams that it waits for without being told.
std::vector<std::shared_ptr<Work>> predecessors(const Stream& stream) {
  std::vector<std::shared_ptr<Work>> last;
  for (const Stream* other : all_streams()) {
    const bool is_tied = other->context == stream.context && other->is_blocking && stream.is_blocking &&
                         (other->is_legacy || stream.is_legacy);
    if ((is_tied || other == &stream) && !other->queue.empty()) last.push_back(other->queue.back());
  }
  return last;
}

std::vector<std::shared_ptr<Work>> awaited_by_host(CUstream handle) {
  current();
  const Stream& stream = stream_of(handle);
  forbid_during_capture();
  forbid_implicit_capture(stream);
  if (stream.capture) invalidate(*stream.capture, "the stream is capturing");
  if (stream.context->fault != CUDA_SUCCESS) fail(stream.context->fault);
  return predecessors(stream);
}

}  // namespace

Stream& stream_of(CUstream handle) {
  auto& streams = lasting<Streams>();
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    Context& context = current();
    const bool is_legacy = handle != CU_STREAM_PER_THREAD;
    auto& stream = is_legacy ? streams.legacy[static_cast<std::size_t>(context.device)]
                             : streams.per_thread[{context.device, std::this_thread::get_id()}];
    if (!stream) stream = create(context);
    stream->is_legacy = is_legacy;
    return *stream;
  }
  const auto found = streams.named.find(handle);
  require(found != streams.named.end(), "no such stream", CUDA_ERROR_INVALID_HANDLE);
  return *found->second;
}

std::vector<Stream*> all_streams() {
  std::vector<Stream*> streams;
  for (const auto& each : lasting<Streams>().all) {
    if (const auto stream = each.lock()) streams.push_back(stream.get());
  }
  return streams;
}

std::shared_ptr<Work> enqueue(Stream& stream, Work work) {
  forbid_implicit_capture(stream);
  if (stream.capture) {
    if (work.run && stream.is_watched) invalidate(*stream.capture, "the stream has joined a capture");
    return nullptr;
  }
  if (stream.is_watched && work.counter != nullptr) ++*work.counter;
  if (knobs.instant != 0 && (stream.is_watched || !work.run) && stream.queue.empty()) {
    mutex().unlock();
    if (work.signal) {
      work.run();
      work.signal();
    }
    mutex().lock();
    return nullptr;
  }
  if (stream.is_watched && work.counter != nullptr) ++knobs.unfinished;
  std::ranges::copy(predecessors(stream), std::back_inserter(work.after));
  work.due = std::chrono::steady_clock::now() + kLateness;
  if (stream.queue.empty()) {
    // The thread lets go of the stream under the lock, which keeps `all_streams` valid.
    std::thread([owner = stream.shared_from_this()]() mutable {
      drain(owner);
      const std::lock_guard lock(mutex());
      owner.reset();
    }).detach();
  }
  const std::shared_ptr<Work>& added = stream.queue.emplace_back(std::make_shared<Work>(std::move(work)));
  if (const std::size_t queues = hardware_queues())
    added->behind =
        std::exchange(lasting<Streams>().last_work[{stream.context->device, stream.number % queues}], added);
  return added;
}

void stall_while_hung() {
  if (knobs.hang != 0) {
    std::unique_lock lock(mutex());
    ++knobs.hung;
    changed().wait(lock, [] { return knobs.hang == 0; });
    --knobs.hung;
  }
  std::this_thread::sleep_for(std::chrono::microseconds(knobs.slow_microseconds));
}

void wait_for_whole_gpu(const Context& context) {
  std::vector<std::shared_ptr<Work>> last;
  for (const Stream* stream : all_streams()) {
    if (stream->context == &context && !stream->queue.empty()) last.push_back(stream->queue.back());
  }
  require(changed().wait_for(mutex(), kDeadlock, [&] { return are_done(last); }),
          "it waits for the whole GPU, while a stream is held back", CUDA_ERROR_TIMEOUT);
}

}  // namespace test_cuda

using namespace test_cuda;

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return call([&] {
    current();
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = kGreatestPriority;
  });
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  return call([&] {
    require(flags <= CU_STREAM_NON_BLOCKING, "unknown flags");
    auto stream = create(current());
    stream->is_blocking = flags != CU_STREAM_NON_BLOCKING;
    stream->is_watched = priority < 0;
    *handle = new_handle<CUstream>();
    lasting<Streams>().named[*handle] = std::move(stream);
  });
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  return call([&] {
    current();
    require(lasting<Streams>().named.erase(handle) == 1, "no such stream", CUDA_ERROR_INVALID_HANDLE);
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return call([&] { *context = handle_of(*stream_of(handle).context); });
}

CUresult cuStreamQuery(CUstream handle) {
  bool is_idle = false;
  const CUresult result = call([&] {
    ++knobs.polls;
    is_idle = awaited_by_host(handle).empty();
  });
  return result != CUDA_SUCCESS || is_idle ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call([&] {
    const auto awaited = awaited_by_host(handle);
    changed().wait(mutex(), [&] { return are_done(awaited); });
    current();
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  return call([&] {
    current();
    enqueue(stream_of(handle), {.run = [=] { function(argument); }, .keeps_its_queue = true});
  });
}
