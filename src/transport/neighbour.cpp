#include "transport/neighbour.h"

#include <sys/uio.h>

#include "memory/copy.h"

namespace towline {
namespace {

std::size_t read_process(pid_t pid, const std::vector<iovec>& here, const std::vector<iovec>& there) {
  const ssize_t bytes = ::process_vm_readv(pid, here.data(), here.size(), there.data(), there.size(), 0);
  if (bytes > 0) return static_cast<std::size_t>(bytes);
  if (errno == ESRCH) fail(Code::kPeerLost, "the peer's process has ended");
  if (errno == EFAULT) fail(Code::kPeerLost, "the peer's memory is gone");
  fail_errno(Code::kUnavailable, "cross-memory attach is forbidden");
}

// The last mapping of a dead peer's pool frees its pages, at about 170 ms a GiB. No thread that serves other
// peers may pay that.
std::shared_ptr<SharedMemory> unmapped_in_background(std::shared_ptr<SharedMemory> pool) {
  SharedMemory* memory = pool.get();
  return {memory, [pool = std::move(pool)](SharedMemory* /*same*/) mutable {
            attempt([&] { Threads().spawn("towline-unmap", [last = std::move(pool)] {}); });
          }};
}

std::string without_attach(const Error& why) {
  return cat("same host; its pool is mapped, and its other memory goes through a shared ring: ", why.what());
}

std::string ring_only(std::string_view why) {
  return cat("same host; everything goes through a shared ring: ", why);
}

void check_lease(const SharedMemory& board, Lease lease) {
  if (!still_holds(board, lease)) fail(Code::kExpired, "the source ended the lease during the read");
}

}  // namespace

void Neighbour::Process::check_identity() const {
  std::uint64_t found = 0;
  read_process(pid, {{&found, sizeof found}}, {{reinterpret_cast<void*>(board_address), sizeof found}});
  if (found != incarnation) fail(Code::kPeerLost, "the peer's pid belongs to another process");
}

void Neighbour::Process::read(const Layout& source, const Layout& destination, Range chunk) const {
  std::vector<char> packed(destination.is_fine() ? chunk.length : 0);
  std::vector<iovec> here;
  std::vector<iovec> there;
  for (std::uint64_t done = 0; done < chunk.length; done += read_process(pid, here, there)) {
    const Range rest{chunk.offset + done, chunk.length - done};
    list_pieces(source, rest, there);
    if (packed.empty()) {
      list_pieces(destination, rest, here);
    } else {
      here = {{&packed[done], rest.length}};
    }
  }
  if (!packed.empty()) scatter(packed.data(), destination, chunk);
}

Neighbour::Neighbour(const Introduction& introduction, bool isolate)
    : process_{introduction.pid, introduction.board_address, introduction.incarnation} {
  findings_ = isolate ? ring_only("this node has isolate=True") : probe(introduction);
}

std::string Neighbour::probe(const Introduction& introduction) {
  if (introduction.files.size() != 2) {
    return ring_only("the peer has isolate=True, or cannot seal its memory");
  }
  Outcome problem = attempt([&] {
    board_ = SharedMemory::open(introduction.files[0]);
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
  return "same host; its pool is mapped, and its other memory is read by cross-memory attach";
}

void Neighbour::give_up_attach(const Error& why) {
  abilities_.attach = false;
  findings_ = without_attach(why);
}

CopyJob Neighbour::job(const wire::Grant& grant, std::shared_ptr<Transfer> transfer) const {
  const bool mapped = grant.route == wire::Route::kMapped;
  const Layout source(grant.segments);
  if (!(mapped ? abilities_.map && source.lies_within({0, pool_->size()}) : abilities_.attach) ||
      source.size() != transfer->destination().size()) {
    fail(Code::kRefused, "the peer granted memory that is out of bounds");
  }
  const Lease lease{grant.word, grant.stamp};
  if (mapped) {
    return {std::move(transfer),
            [pool = pool_, source = source.rebased(0, pool_->addresses().offset)](
                const Layout& destination, Range chunk) { copy(source, destination, chunk); },
            [board = board_, lease] { check_lease(*board, lease); }};
  }
  return {std::move(transfer),
          [process = process_, source, board = board_, lease](const Layout& destination, Range chunk) {
            // A source that has revoked the lease may also have unmapped the memory.
            const Outcome problem = attempt([&] { process.read(source, destination, chunk); });
            check_lease(*board, lease);
            if (problem) throw Error(*problem);
          },
          [process = process_] { process.check_identity(); }};
}

}  // namespace towline
