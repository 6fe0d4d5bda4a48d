// Memory of another process. A handle names the exporter's file, which the importer opens through /proc.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>

#include "capture.h"
#include "memory.h"

using namespace test_cuda;

namespace {

struct Handle {
  pid_t process;
  int file;
  ino_t inode;
  std::uint64_t bytes;
  std::int64_t device;
};
static_assert(sizeof(Handle) <= sizeof(CUipcMemHandle));

struct Import {
  Context* context;
  ino_t inode;
  int references;
};

using Imports = std::map<CUdeviceptr, Import>;

ino_t inode_of(int file) {
  struct stat status{};
  return ::fstat(file, &status) == 0 ? status.st_ino : 0;
}

CUdeviceptr map_file(const Handle& handle, Context& context) {
  const std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || status.st_ino != handle.inode) fail(CUDA_ERROR_INVALID_HANDLE);
  auto block = std::make_shared<Block>(Block::Kind::kImported, context, handle.bytes);
  block->map(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  block->device = static_cast<int>(handle.device);
  add_block(block);
  return block->address;
}

}  // namespace

CUresult cuIpcGetMemHandle(CUipcMemHandle* exported, CUdeviceptr address) {
  return call([&] {
    current();
    const auto block = find_block(address);
    require(block && block->address == address, "no allocation starts at the address");
    if (!block->is_exportable) fail(CUDA_ERROR_INVALID_VALUE);
    const Handle handle{::getpid(), block->file, inode_of(block->file), block->bytes, block->device};
    *exported = {};
    std::memcpy(exported->reserved, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle exported, unsigned flags) {
  return call([&] {
    Context& context = current();
    forbid_during_capture();
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "unknown flags");
    Handle handle{};
    std::memcpy(&handle, exported.reserved, sizeof handle);
    if (handle.process == ::getpid()) fail(CUDA_ERROR_INVALID_CONTEXT);
    changed().wait(mutex(), [] { return knobs.hang_imports == 0; });
    if (knobs.refuse_imports != 0) fail(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    for (auto& [start, open] : lasting<Imports>()) {
      if (open.context != &context || open.inode != handle.inode) continue;
      ++open.references;
      *address = start;
      return;
    }
    *address = map_file(handle, context);
    lasting<Imports>()[*address] = {&context, handle.inode, 1};
    ++knobs.imports;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return call([&] {
    const Context& context = current();
    const auto found = lasting<Imports>().find(address);
    require(found != lasting<Imports>().end() && found->second.context == &context,
            "this context has opened no handle at the address");
    if (--found->second.references > 0) return;
    lasting<Imports>().erase(found);
    remove_block(address, Block::Kind::kImported);
    --knobs.imports;
  });
}
