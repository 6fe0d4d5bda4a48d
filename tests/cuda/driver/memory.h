// The memory that the GPUs know.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "rules.h"

namespace test_cuda {

/// The memory of a GPU is a file that is mapped twice: where the program sees it, without access, and at an
/// alias. With TEST_CUDA_PEER_MEMORY=1 the first mapping is open too, so that Soft-RoCE can register it. With
/// `astray` that has other pages, as where a NIC's writes are lost on their way.
struct Block {
  enum class Kind : std::uint8_t { kDevice, kImported, kMapped, kHostAllocated, kHostRegistered };

  Block(Kind of_kind, Context& in_context, std::uint64_t length);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  bool is_host() const { return kind == Kind::kHostAllocated || kind == Kind::kHostRegistered; }
  char* reach(std::uint64_t at) const { return alias + (at - address); }
  /// Maps `file`, which the block closes in the end.
  void map(int owned_file);
  bool allows(const Context& user, bool writing) const;

  Kind kind;
  Context* context;
  std::uint64_t bytes;
  std::uint64_t address = 0;
  char* alias = nullptr;
  int file = -1;
  /// For imported memory, the exporter's GPU.
  int device;
  /// Whether kernels of other contexts can address it.
  bool is_portable = false;
  bool is_exportable = false;
  /// Its buffer id.
  std::uint64_t id;
  /// For work that is running.
  std::atomic<bool> is_gone = false;

  /// Of one that is mapped: its pages, the addresses that were reserved, and what each GPU may do.
  std::shared_ptr<void> pages;
  std::uint64_t reserved_at = 0;
  std::uint64_t reserved_bytes = 0;
  std::array<CUmemAccess_flags, kGpus> access{};
};

constexpr std::uint64_t kCapacity = std::uint64_t{16} << 30;

/// Maps a file where the program sees it.
char* map_for_program(std::uint64_t bytes, int file, std::uint64_t at = 0);
char* map_or_fail(std::uint64_t bytes, int access, int flags, int file, std::uint64_t at = 0);

/// These need the lock.
void add_block(std::shared_ptr<Block> block);
/// Null unless one block has all of these bytes.
std::shared_ptr<Block> find_block(std::uint64_t address, std::uint64_t bytes = 1);
/// Empty unless they have all of these bytes.
std::vector<std::shared_ptr<Block>> blocks_under(std::uint64_t address, std::uint64_t bytes);
/// Waits for the whole GPU, and takes out the block of that kind which starts at `address`.
std::shared_ptr<Block> remove_block(std::uint64_t address, Block::Kind kind);

}  // namespace test_cuda
