#pragma once

#include <map>
#include <mutex>
#include <span>

#include "base/clock.h"
#include "memory/cuda/mirror.h"
#include "memory/export.h"

namespace towline::cuda {

/// Addresses that were reserved for driver-mapped memory, and the buffers in them that Towline has used. It
/// holds their pages, maps them for this process's copies, and makes files of them for neighbours.
///
/// Within one, an address never changes its buffer. It is retired when one does, or after it has been idle,
/// and the next use makes another. So its id is all that a neighbour needs to know whether a mapping is still
/// good. Any thread may use it.
class Reservation final : public Export {
 public:
  struct File {
    Range addresses;
    Fd file;
  };

  Reservation(Range reserved, int its_device) : Export(Kind::kCudaFiles, reserved, its_device) {}
  ~Reservation() override { retire(); }

  /// False if it is retired, or has another buffer there.
  bool add(const Buffer& buffer, std::shared_ptr<const Pages> pages);
  /// The one that it has at that address, if that has that id.
  std::optional<Buffer> find(std::uint64_t address, std::uint64_t buffer_id) const;
  /// Whether it has the buffer, and the program has asked for pages that can be shared.
  bool can_share(const Buffer& buffer) const;

  /// Null once it is retired.
  std::shared_ptr<Mirror> mirror() const;
  /// False once the driver has refused, or if it has buffers of several GPUs.
  bool can_mirror() const { return can_mirror_; }
  /// Waits for the driver.
  void mirror(const Buffer& buffer);
  /// For at most `most` of the buffers that have a part of `wanted`. Waits for the driver, and throws
  /// kUnavailable.
  std::vector<File> files(std::span<const Range> wanted, std::size_t most) const;

  void note_use() { used_at_ = Clock::now(); }
  Time used_at() const { return used_at_; }
  Buffers held() const;
  /// Lets go of the pages, on another thread. Copies that have its mirror may finish.
  void retire();

 private:
  struct Held {
    Buffer buffer;
    std::shared_ptr<const Pages> pages;
  };
  /// By their ends.
  using HeldMap = std::map<std::uint64_t, Held>;

  std::optional<Held> held_at(std::uint64_t address) const;

  mutable std::mutex mutex_;
  HeldMap held_;
  std::shared_ptr<Mirror> mirror_ = std::make_shared<Mirror>(device, addresses);
  std::atomic<bool> can_mirror_ = true;
  std::atomic<Time> used_at_ = Clock::now();
};

}  // namespace towline::cuda
