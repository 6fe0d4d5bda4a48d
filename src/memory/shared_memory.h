#pragma once

#include <cstdint>
#include <memory>

#include "base/fd.h"
#include "memory/range.h"

namespace towline {

/// A mapped memfd that only its maker can write, and nobody can resize. It has no name in any file system,
/// so it vanishes with the last process that maps it. Failures throw kUnavailable.
class SharedMemory {
 public:
  static std::shared_ptr<SharedMemory> create(const char* name, std::uint64_t bytes);
  /// Maps a peer's memory for reading. An empty `file` is one that the kernel dropped on its way here.
  static std::shared_ptr<SharedMemory> open(const Fd& file);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  /// Takes all pages now, huge ones where it can, so that no transfer waits for them.
  void prefault(Range part);
  /// Zero if that is not known.
  std::uint64_t resident_bytes() const;

  char* data() const { return data_; }
  std::uint64_t size() const { return size_; }
  Range addresses() const { return {reinterpret_cast<std::uint64_t>(data_), size_}; }
  /// The file to give to peers; -1 if the kernel cannot seal it against their writes.
  int file() const { return file_.get(); }
  /// Saves a descriptor once no further peer needs it.
  void close_file() { file_ = Fd(); }

 private:
  SharedMemory(const Fd& file, std::uint64_t bytes, int protection);

  char* data_;
  std::uint64_t size_;
  Fd file_;
};

}  // namespace towline
