#include "memory/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "towline/options.h"

namespace towline {
namespace {

// By value, as the headers of older C libraries lack them.
constexpr int kSealFutureWrite = 0x10;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

constexpr std::uint64_t kPage = 4096;
constexpr std::uint64_t kHugePage = 2 * kMiB;

__attribute__((no_sanitize("thread"))) void touch(const volatile char* byte) {
  [[maybe_unused]] const char read = *byte;
}

// A free address at which huge pages can be mapped. The kernel sees to that only if they are its default.
void* aligned_address(std::uint64_t bytes) {
  if (bytes < kHugePage) return nullptr;
  void* found =
      ::mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (found == MAP_FAILED) return nullptr;
  ::munmap(found, bytes + kHugePage);
  return static_cast<char*>(found) + -reinterpret_cast<std::uintptr_t>(found) % kHugePage;
}

}  // namespace

SharedMemory::SharedMemory(const Fd& file, std::uint64_t bytes, int protection)
    : data_(static_cast<char*>(::mmap(aligned_address(bytes), bytes, protection, MAP_SHARED, file.get(), 0))),
      size_(bytes) {
  if (data_ == MAP_FAILED) fail_errno(Code::kUnavailable, "cannot map shared memory");
  ::madvise(data_, size_, MADV_HUGEPAGE);
  ::madvise(data_, size_, MADV_DONTDUMP);
}

SharedMemory::~SharedMemory() { ::munmap(data_, size_); }

std::shared_ptr<SharedMemory> SharedMemory::create(const char* name, std::uint64_t bytes) {
  bytes = std::max(bytes, kPage);
  Fd file(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    fail_errno(Code::kUnavailable, "cannot create shared memory");
  }
  std::shared_ptr<SharedMemory> memory(new SharedMemory(file, bytes, PROT_READ | PROT_WRITE));
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | kSealFutureWrite | F_SEAL_SEAL) == 0) {
    memory->file_ = std::move(file);
  }
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::open(const Fd& file) {
  if (!file) fail_errno(Code::kUnavailable, "the peer's shared memory did not arrive", EMFILE);
  // Reading a file that has shrunk would raise SIGBUS.
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  struct stat status{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0) {
    fail(Code::kUnavailable, "the peer's shared memory is not sealed");
  }
  std::shared_ptr<SharedMemory> memory(
      new SharedMemory(file, static_cast<std::uint64_t>(status.st_size), PROT_READ));
  // A forked child has no use for it, and would keep a dead peer's memory for as long as it lives.
  ::madvise(memory->data_, memory->size_, MADV_DONTFORK);
  return memory;
}

std::uint64_t SharedMemory::resident_bytes() const {
  struct stat status{};
  return ::fstat(file_.get(), &status) == 0 ? static_cast<std::uint64_t>(status.st_blocks) * 512 : 0;
}

// Distributions give shared memory no huge pages, but from Linux 6.1 a range that is not empty can ask for
// one. They speed up copies, and spare each reader a fault for every 64 KiB that it reads for the first time.
// Each call holds the process's address space for one huge page only.
void SharedMemory::prefault(Range part) {
  for (std::uint64_t at = part.offset; at < part.end(); at += kHugePage) {
    const std::uint64_t bytes = std::min(kHugePage, part.end() - at);
    ::madvise(data_ + at, kPage, kPopulateWrite);
    if (bytes == kHugePage) ::madvise(data_ + at, bytes, kCollapse);
    if (::madvise(data_ + at, bytes, kPopulateWrite) == 0) continue;
    if (errno != EINVAL) fail_errno(Code::kUnavailable, "cannot take the pool's memory");
    // Kernels before 5.14. It only reads, as the pages may be in use.
    for (std::uint64_t page = at; page < at + bytes; page += kPage) touch(data_ + page);
  }
}

}  // namespace towline
