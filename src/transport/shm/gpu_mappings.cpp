#include "transport/shm/gpu_mappings.h"

#include <atomic>
#include <cstring>
#include <mutex>

#include "base/backoff.h"
#include "base/threads.h"
#include "memory/cuda/driver.h"

namespace towline {

// The bytes are the address at which the allocation starts, and then its handle.
std::shared_ptr<Export> export_gpu_memory(Range addresses, int device) {
  const cuda::IpcHandle exported = cuda::driver().export_memory(device, addresses);
  auto made = std::make_shared<Export>(Export::Kind::kCudaIpc, addresses, device);
  made->bytes.assign(reinterpret_cast<const char*>(&exported.base), sizeof exported.base) += exported.handle;
  return made;
}

class GpuMappings::Mapping {
 public:
  Mapping(const wire::RemoteRegion& region, int device, const std::shared_ptr<std::atomic<int>>& closing)
      : device_(device), closing_(closing) {
    if (region.bytes.size() < sizeof base_)
      fail(Code::kRefused, Reason::kMalformed, "the peer's keys are malformed");
    std::memcpy(&base_, region.bytes.data(), sizeof base_);
    handle_ = region.bytes.substr(sizeof base_);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (!memory_.owner) return;
    ++*closing_;
    attempt([this] {
      release_in_background(
          {nullptr, [owner = std::move(memory_.owner), closing = closing_](const void* /*null*/) mutable {
             owner.reset();
             --*closing;
           }});
    });
  }

  bool has_just_failed() const { return Clock::now() < retry_at_.load(); }

  /// Moves a segment, which takes up `extent`, from the peer's addresses to this process's.
  void translate(Segment& segment, Range extent) {
    const std::lock_guard lock(mutex_);
    if (!memory_.owner) open();
    if (!Range{base_, memory_.addresses.length}.contains(extent)) {
      fail(Code::kRefused, "the peer granted memory that is out of bounds");
    }
    segment.base += memory_.addresses.offset - base_;
    segment.device = device_;
  }

 private:
  // The driver refuses memory that has taken the place of some that is still mapped here.
  void open() {
    const auto import = [this] { memory_ = cuda::driver().import_memory(device_, handle_); };
    const bool follows_a_close = *closing_ > 0;
    Outcome problem = attempt(import);
    if (problem && follows_a_close) {
      const Time deadline = Clock::now() + kRetryAfter;
      for (Backoff backoff; *closing_ > 0 && Clock::now() < deadline;) backoff.pause();
      problem = attempt(import);
    }
    if (!problem) return;
    retry_at_ = Clock::now() + kRetryAfter;
    throw Error(*problem);
  }

  static constexpr Duration kRetryAfter = std::chrono::seconds(1);

  std::string handle_;
  std::uint64_t base_ = 0;
  const int device_;
  const std::shared_ptr<std::atomic<int>> closing_;
  std::mutex mutex_;
  cuda::Allocation memory_;
  std::atomic<Time> retry_at_ = Time::min();
};

struct GpuMappings::Granted {
  Layout layout;
  /// One for each segment.
  std::vector<std::shared_ptr<Mapping>> mappings{};
  std::mutex mutex{};
  bool is_translated = false;

  const Layout& translated() {
    const std::lock_guard lock(mutex);
    if (is_translated) return layout;
    std::vector<Segment> segments = layout.segments();
    for (std::size_t at = 0; at < segments.size(); ++at)
      mappings[at]->translate(segments[at], layout.extents()[at]);
    layout = Layout(std::move(segments));
    is_translated = true;
    return layout;
  }
};

GpuMappings::Source GpuMappings::source(const wire::Grant& grant, int device) {
  const auto granted = std::make_shared<Granted>(grant.segments);
  for (const Range extent : granted->layout.extents()) {
    const wire::RemoteRegion& region = region_at(grant.keys, extent.offset);
    if (!region.is(Export::Kind::kCudaIpc)) return nullptr;
    std::shared_ptr<Mapping>& mapping = by_region_[{region.id, device}];
    if (!mapping) mapping = std::make_shared<Mapping>(region, device, closing_);
    if (mapping->has_just_failed()) return nullptr;
    granted->mappings.push_back(mapping);
  }
  return [granted]() -> const Layout& { return granted->translated(); };
}

void GpuMappings::retire(std::uint64_t region) {
  std::erase_if(by_region_, [region](const auto& entry) { return entry.first.first == region; });
}

}  // namespace towline
