#include "transport/shm/local_peer.h"

#include <sys/uio.h>

#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/copy_guard.h"
#include "memory/cursor.h"
#include "memory/scratch.h"

namespace towline {
namespace {

// The last mapping of a dead peer's pool frees its pages, at about 170 ms a GiB. No thread that serves other
// peers may pay that.
std::shared_ptr<SharedMemory> unmapped_in_background(std::shared_ptr<SharedMemory> pool) {
  SharedMemory* memory = pool.get();
  return {memory, [pool = std::move(pool)](SharedMemory* /*same*/) mutable {
            release_in_background(std::move(pool));
          }};
}

}  // namespace

/// Reads the source's memory, and tells it from a later process with the same pid. A read waits while that
/// process is swapped out or forks. Thread-safe.
class LocalPeer::Process {
 public:
  explicit Process(const Introduction& source)
      : pid_(source.pid), board_address_(source.board_address), incarnation_(source.incarnation) {}

  /// Throws kUnavailable unless attach works.
  void probe() {
    if (const Outcome problem = has_passed_ ? std::nullopt : attempt([this] { check_identity(); })) {
      forbid(*problem);
      fail(Code::kUnavailable, *problem);
    }
    has_passed_ = true;
  }
  bool has_passed() const { return has_passed_; }

  void forbid(const Error& why) {
    const std::lock_guard lock(mutex_);
    obstacle_ = why;
    has_passed_ = false;
  }
  Outcome obstacle() const {
    const std::lock_guard lock(mutex_);
    return obstacle_;
  }

  void check_identity() const {
    std::uint64_t found = 0;
    const Outcome problem = attempt([&] {
      read_some({{&found, sizeof found}}, {{reinterpret_cast<void*>(board_address_), sizeof found}});
    });
    if (problem && problem->reason() != Reason::kMemoryGone) throw Error(*problem);
    if (found != incarnation_ && !TOWLINE_WITHOUT(process_identity_check))
      fail(Code::kPeerLost, Reason::kPeerClosed, "the peer's pid belongs to another process");
  }

  void read(const Layout& source, Transfer& transfer, Range chunk) const {
    const Layout& destination = transfer.destination();
    const bool is_direct = !destination.needs_packing() && transfer.gate().admits_the_kernel();
    const std::shared_ptr<char> packed =
        is_direct ? nullptr : scratch(destination.device(), chunk_for(kHost, destination.device()));
    std::vector<iovec> here;
    std::vector<iovec> there;
    for (std::uint64_t done = 0; done < chunk.length; done += read_some(here, there)) {
      const Range rest{chunk.offset + done, chunk.length - done};
      list_pieces(source, rest, there);
      if (is_direct) {
        list_pieces(destination, rest, here);
      } else {
        here = {{packed.get() + done, rest.length}};
      }
    }
    if (packed) scatter(packed.get(), destination, chunk, transfer.gate());
  }

  /// One system call reads the pieces and the process's identity, for which `pieces` has a spare last place.
  bool read_at_once(std::span<iovec> pieces, iovec buffer) const {
    std::uint64_t found = 0;
    const std::array<iovec, 2> here{buffer, {&found, sizeof found}};
    pieces.back() = {reinterpret_cast<void*>(board_address_), sizeof found};
    const ssize_t bytes = ::process_vm_readv(pid_, here.data(), here.size(), pieces.data(), pieces.size(), 0);
    return bytes == static_cast<ssize_t>(buffer.iov_len + sizeof found) &&
           (found == incarnation_ || TOWLINE_WITHOUT(process_identity_check));
  }

 private:
  std::size_t read_some(const std::vector<iovec>& here, const std::vector<iovec>& there) const {
    const ssize_t bytes = ::process_vm_readv(pid_, here.data(), here.size(), there.data(), there.size(), 0);
    if (bytes > 0) return static_cast<std::size_t>(bytes);
    if (errno == ESRCH) fail(Code::kPeerLost, Reason::kPeerClosed, "the peer's process has ended");
    if (errno == EFAULT) throw memory_gone("host memory at one end of the transfer");
    fail_errno(Code::kUnavailable, "cross-memory attach is forbidden");
  }

  const pid_t pid_;
  const std::uint64_t board_address_;
  const std::uint64_t incarnation_;
  std::atomic<bool> has_passed_ = false;
  mutable std::mutex mutex_;
  Outcome obstacle_;
};

LocalPeer::LocalPeer(const Introduction& introduction, protocol::SessionId session, ThreadPool& pool,
                     bool isolate, GpuTrouble::Warn warn_of_gpu)
    : session_(session), gpu_trouble_(std::make_shared<GpuTrouble>(std::move(warn_of_gpu))) {
  const Outcome problem = attempt([&] {
    const std::vector<Fd>& files = introduction.files;
    if (isolate) fail(Code::kUnavailable, "this node has isolate=True");
    if (files.empty()) fail(Code::kUnavailable, "the peer has isolate=True, or cannot seal its memory");
    std::shared_ptr<SharedMemory> board = SharedMemory::open(files[0]);
    if (files.size() > 1) pool_ = unmapped_in_background(SharedMemory::open(files[1]));
    board_ = std::move(board);
    if (introduction.pid == 0) fail(Code::kUnavailable, "the peer is in another PID namespace");
    process_ = std::make_shared<Process>(introduction);
    const auto probe = [process = process_] { attempt([&] { process->probe(); }); };
    TOWLINE_WITHOUT(probing_on_the_pool) ? probe() : pool.run(session, probe);
  });
  if (problem) obstacle_ = problem->what();
}

std::string LocalPeer::findings() const {
  if (!board_) return "same host; everything goes through a shared ring: " + obstacle_;
  const std::string forbidden = why_no_attach();
  return cat("same host; its pool is mapped, and its other memory ",
             !forbidden.empty()
                 ? "goes through a shared ring: " + forbidden
                 : "is read by cross-memory attach, or through a shared ring if the item is above its "
                   "attach_limit",
             gpu_trouble_->findings());
}

std::string LocalPeer::why_no_attach() const {
  const Outcome forbidden = process_ ? process_->obstacle() : std::nullopt;
  return forbidden ? forbidden->what() : obstacle_;
}

LocalPeer::RegionReader LocalPeer::region_reader() const {
  return process_ && process_->has_passed() ? RegionReader{process_, board_} : RegionReader{};
}

bool LocalPeer::RegionReader::read(std::span<iovec> pieces, iovec buffer, std::uint64_t epoch) const {
  const auto holds = [&] {
    return still_holds(*board, {kEpochWord, epoch}) || TOWLINE_WITHOUT(region_epoch_check);
  };
  return process && holds() && process->read_at_once(pieces, buffer) && holds();
}

// Attach also faults on a device's memory that is mapped into a process, which that process can read.
bool LocalPeer::give_up(Route route, const Error& why) {
  if (route != Route::kAttach) return false;
  if (why.code() == Code::kUnavailable) process_->forbid(why);
  return why.code() == Code::kUnavailable ||
         (why.reason() == Reason::kMemoryGone && !TOWLINE_WITHOUT(ring_after_a_fault));
}

std::shared_ptr<const GpuPlan> LocalPeer::plan(const wire::Grant& grant, const Layout& destination) {
  return std::make_shared<GpuPlan>(grant, destination, gpu_mappings_, gpu_trouble_, board_);
}

std::shared_ptr<const CopyJob> LocalPeer::job(const std::shared_ptr<const GpuPlan>& plan,
                                              const std::shared_ptr<Transfer>& transfer) const {
  return std::make_shared<CopyJob>(CopyJob{
      .transfer = transfer,
      .copy = [plan, transfer](const Layout& /*same*/, Range chunk) { plan->copy(chunk, transfer->gate()); },
      .confirm = [plan] { plan->confirm(); },
      .source_device = transfer->destination().device(),
      .owner = session_});
}

std::shared_ptr<const CopyJob> LocalPeer::job(Route route, const wire::Grant& grant,
                                              const std::shared_ptr<Transfer>& transfer) {
  // A transfer that grows keeps its route, as each confirms only its own bytes. If that fails, it starts
  // anew.
  const bool is_bound = transfer->route() != Route::kInline && !TOWLINE_WITHOUT(keeping_the_route);
  if (is_bound) route = transfer->route();
  if (route == Route::kRing || (route == Route::kAttach && !is_bound && (!process_ || process_->obstacle())))
    return nullptr;
  const Layout& source = grant.segments;
  const bool is_in_pool =
      pool_ && (source.lies_within({0, pool_->size()}) || TOWLINE_WITHOUT(grant_bounds_check));
  if (!board_ || (route == Route::kMapped && !is_in_pool) || source.size() != transfer->destination().size())
    malformed("the peer granted memory that is out of bounds");

  const auto confirm = [board = board_, lease = LeaseWord{grant.word, grant.stamp}] {
    if (!still_holds(*board, lease) && !TOWLINE_WITHOUT(lease_word_check)) throw lease_ended();
  };
  CopyJob job{.transfer = transfer, .copy = nullptr, .confirm = confirm, .owner = session_};
  if (route == Route::kMapped) {
    job.copy = [pool = pool_, there = source.rebased(0, pool_->addresses().offset), transfer](
                   const Layout& destination, Range chunk) {
      copy(there, destination, chunk, transfer->gate());
    };
  } else {
    job.may_stall = !process_->has_passed();
    job.prepare = [process = process_] { process->probe(); };
    job.copy = [process = process_, source, confirm, transfer](const Layout& /*same*/, Range chunk) {
      // A source that has revoked the lease may also have unmapped the memory.
      const Outcome problem = attempt([&] { process->read(source, *transfer, chunk); });
      confirm();
      if (!problem) return;
      if (problem->reason() == Reason::kMemoryGone) process->check_identity();
      throw Error(*problem);
    };
    job.confirm = [process = process_] { process->check_identity(); };
  }
  return std::make_shared<CopyJob>(std::move(job));
}

}  // namespace towline
