#include "transport/shm/neighbour.h"

#include <sys/uio.h>

#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/cursor.h"
#include "memory/scratch.h"

namespace towline {
namespace {

std::size_t read_process(pid_t pid, const std::vector<iovec>& here, const std::vector<iovec>& there) {
  const ssize_t bytes = ::process_vm_readv(pid, here.data(), here.size(), there.data(), there.size(), 0);
  if (bytes > 0) return static_cast<std::size_t>(bytes);
  if (errno == ESRCH) fail(Code::kPeerLost, "the peer's process has ended");
  if (errno == EFAULT) throw memory_gone("host memory at one end of the transfer");
  fail_errno(Code::kUnavailable, "cross-memory attach is forbidden");
}

// The last mapping of a dead peer's pool frees its pages, at about 170 ms a GiB. No thread that serves other
// peers may pay that.
std::shared_ptr<SharedMemory> unmapped_in_background(std::shared_ptr<SharedMemory> pool) {
  SharedMemory* memory = pool.get();
  return {memory, [pool = std::move(pool)](SharedMemory* /*same*/) mutable {
            release_in_background(std::move(pool));
          }};
}

std::string without_attach(const Error& why) {
  return cat("same host; its pool is mapped, and its other memory goes through a shared ring: ", why.what());
}

std::string ring_only(std::string_view why) {
  return cat("same host; everything goes through a shared ring: ", why);
}

void check_lease(const SharedMemory& board, Lease lease) {
  if (!still_holds(board, lease) && !TOWLINE_WITHOUT(lease_word_check)) throw lease_ended();
}

}  // namespace

void Neighbour::Process::check_identity() const {
  std::uint64_t found = 0;
  const Outcome problem = attempt([&] {
    read_process(pid, {{&found, sizeof found}}, {{reinterpret_cast<void*>(board_address), sizeof found}});
  });
  if (problem && problem->reason() != Reason::kMemoryGone) throw Error(*problem);
  if (found != incarnation && !TOWLINE_WITHOUT(process_identity_check))
    fail(Code::kPeerLost, "the peer's pid belongs to another process");
}

void Neighbour::Process::read(const Layout& source, Transfer& transfer, Range chunk) const {
  const Layout& destination = transfer.destination();
  const bool is_direct = !destination.needs_packing() && transfer.gate().admits_the_kernel();
  const std::shared_ptr<char> packed =
      is_direct ? nullptr : scratch(destination.device(), chunk_for(kHost, destination.device()));
  std::vector<iovec> here;
  std::vector<iovec> there;
  for (std::uint64_t done = 0; done < chunk.length; done += read_process(pid, here, there)) {
    const Range rest{chunk.offset + done, chunk.length - done};
    list_pieces(source, rest, there);
    if (!packed) {
      list_pieces(destination, rest, here);
    } else {
      here = {{packed.get() + done, rest.length}};
    }
  }
  if (packed) scatter(packed.get(), destination, chunk, transfer.gate().deadline());
}

Neighbour::Neighbour(const Introduction& introduction, bool isolate)
    : process_{introduction.pid, introduction.board_address, introduction.incarnation} {
  findings_ = isolate ? ring_only("this node has isolate=True") : probe(introduction);
}

std::string Neighbour::probe(const Introduction& introduction) {
  if (introduction.files.empty()) {
    return ring_only("the peer has isolate=True, or cannot seal its memory");
  }
  Outcome problem = attempt([&] {
    board_ = SharedMemory::open(introduction.files[0]);
    if (introduction.files.size() > 1)
      pool_ = unmapped_in_background(SharedMemory::open(introduction.files[1]));
  });
  if (problem) return ring_only(problem->what());
  abilities_.map = true;

  problem = attempt([&] {
    if (process_.pid == 0) fail(Code::kUnavailable, "the peer is in another PID namespace");
    process_.check_identity();
  });
  if (problem) return without_attach(*problem);
  abilities_.attach = true;
  return "same host; its pool is mapped, and its other memory is read by cross-memory attach, or through a "
         "shared ring if the item is above its attach_limit";
}

bool Neighbour::give_up(Route route, const Error& why) {
  if (route == Route::kAttach) {
    abilities_.attach = false;
    findings_ = without_attach(why);
  }
  if (route == Route::kCudaIpc) gpu_findings_ = cat(". GPU memory goes through the ring: ", why.what());
  return route == Route::kAttach || route == Route::kCudaIpc;
}

Way Neighbour::way(const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) {
  const int device = transfer->destination().device();
  // A reader without a GPU of its own in this transfer is not made to start CUDA.
  if (grant.route == wire::Route::kLane || (grant.route == wire::Route::kAttach && !abilities_.attach) ||
      (grant.route == wire::Route::kCudaIpc && device == kHost)) {
    return {};
  }
  const Layout source(grant.segments);
  const bool mapped = grant.route == wire::Route::kMapped;
  if (!abilities_.map ||
      (mapped &&
       !(pool_ && (source.lies_within({0, pool_->size()}) || TOWLINE_WITHOUT(grant_bounds_check)))) ||
      source.size() != transfer->destination().size()) {
    fail(Code::kRefused, "the peer granted memory that is out of bounds");
  }
  const auto confirm = [board = board_, lease = Lease{grant.word, grant.stamp}] {
    check_lease(*board, lease);
  };
  const auto way_of = [](Route route, CopyJob job) {
    return Way{route, std::make_shared<CopyJob>(std::move(job))};
  };

  if (mapped) {
    return way_of(Route::kMapped, {transfer,
                                   [pool = pool_, source = source.rebased(0, pool_->addresses().offset),
                                    transfer](const Layout& destination, Range chunk) {
                                     copy(source, destination, chunk, transfer->gate().deadline());
                                   },
                                   confirm});
  }
  if (grant.route == wire::Route::kCudaIpc) {
    const GpuMappings::Source there = gpu_mappings_.source(grant, device);
    if (!there) return {};
    // The lease is also checked first, as a source that has ended it may be about to free the memory.
    return way_of(Route::kCudaIpc, {transfer,
                                    [there, confirm, transfer](const Layout& destination, Range chunk) {
                                      confirm();
                                      copy(there(), destination, chunk, transfer->gate().deadline());
                                    },
                                    confirm, device,
                                    [there, confirm] {
                                      confirm();
                                      there();
                                    }});
  }
  return way_of(Route::kAttach,
                {transfer,
                 [process = process_, source, confirm, transfer](const Layout& /*same*/, Range chunk) {
                   // A source that has revoked the lease may also have unmapped the memory.
                   const Outcome problem = attempt([&] { process.read(source, *transfer, chunk); });
                   confirm();
                   if (!problem) return;
                   if (problem->reason() == Reason::kMemoryGone) process.check_identity();
                   throw Error(*problem);
                 },
                 [process = process_] { process.check_identity(); }});
}

}  // namespace towline
