#include "node/slow_paths.h"

namespace towline {
namespace {

// The part of the payload that lies on a GPU at both ends.
std::uint64_t bytes_between_gpus(const Stretches& source, const Layout& destination) {
  std::uint64_t bytes = 0;
  for (std::uint64_t at = 0; at < destination.size();) {
    const std::uint64_t end = std::min(source.at(at).end, destination.stretch_at(at).end);
    if (source.at(at).reach != Reach::kOnHost && destination.stretch_at(at).device != kHost)
      bytes += end - at;
    at = end;
  }
  return bytes;
}

std::string why_the_ring(const LocalPeer& source) {
  if (!source.abilities().map) {
    return cat(
        "a shared ring, which costs a second copy, as its pool cannot be mapped: ", source.why_no_attach(),
        ". Check this process's limits on address space and descriptors (ulimit -v and -n)");
  }
  return cat("a shared ring, which costs a second copy: ", source.why_no_attach(),
             ". Let the processes read each other (one PID namespace, and SYS_PTRACE or "
             "kernel.yama.ptrace_scope=0). If the ring is intended, set attach_limit=0 "
             "(TOWLINE_ATTACH_LIMIT) at the source");
}

std::string explanation(Fallback fallback, const Session& session) {
  switch (fallback) {
    case Fallback::kTcpOnOneHost:
      return cat(
          "TCP, although that node is on this machine, as the two cannot reach each other's Unix sockets",
          ". For shared memory, give both processes one network namespace, or one folder as socket_dir "
          "(TOWLINE_SOCKET_DIR). If TCP is intended, set transport=tcp (TOWLINE_TRANSPORT)");
    case Fallback::kTcpInsteadOfRdma:
      return cat("TCP, although there is RDMA hardware: ", session.findings(),
                 ". Run `towline doctor` at both ends. If TCP is intended, set transport=tcp "
                 "(TOWLINE_TRANSPORT)");
    case Fallback::kExtraHostCopy:
      return session.local_peer ? why_the_ring(*session.local_peer) : "a shared ring";
    case Fallback::kRdmaStaged:
      return "a staging buffer for RDMA, which costs a copy, as the NICs do not reach the memory at one end. "
             "Call register() for long-lived tensors at both ends. If you do, the peer's log or `towline "
             "doctor` there has the cause";
    case Fallback::kExtraGpuCopy:
      return "an extra copy on its GPU, as the source's memory cannot be mapped here. Call register() for "
             "long-lived tensors at the source. If you do, its log has the cause";
    default:
      return "host memory or a NIC, although both ends are GPUs of this host. Let each process see the "
             "other's GPU, and run `towline doctor`";
  }
}

}  // namespace

void note_slow_paths(const NetworkContext& context, const Session& session, const wire::Grant& grant,
                     const Transfer& transfer, const net::Warn& warn) {
  const auto note = [&](Fallback fallback, std::uint64_t bytes) {
    if (fallback == Fallback::kNone || bytes == 0 || context.fallbacks->count(fallback, bytes)) return;
    const std::string warning =
        cat("Slow path: transfers from ", session.peer.name, " use ", explanation(fallback, session));
    context.fallbacks->explain(fallback, warning);
    warn(warning);
  };
  const Layout& destination = transfer.destination();
  const Transfer::BytesByRoute moved = transfer.bytes_by_route();
  const auto by = [&](Route route) { return moved.at(static_cast<std::size_t>(route)); };
  note(session.peer.rdma ? Fallback::kTcpInsteadOfRdma : session.peer.fallback, by(Route::kStream));
  if (transfer.chooses_staging()) return;
  if (grant.route == wire::Route::kCudaIpc && grant.stretches.fit(destination.size()) &&
      destination.device() != kHost) {
    const std::uint64_t wanted = bytes_between_gpus(grant.stretches, destination);
    note(Fallback::kExtraGpuCopy, by(Route::kCudaStaged));
    note(Fallback::kGpuThroughHost, wanted - std::min(wanted, by(Route::kCudaIpc) + by(Route::kCudaStaged)));
  } else if (!session.local_peer) {
    note(Fallback::kRdmaStaged, transfer.staged_for_nics());
  } else if (by(Route::kRing) > 0 && grant.route != wire::Route::kCudaIpc &&
             !session.local_peer->why_no_attach().empty()) {
    note(Fallback::kExtraHostCopy, by(Route::kRing));
  }
}

}  // namespace towline
