#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "protocol/outbox.h"
#include "transport/copy_job.h"
#include "transport/transfer.h"
#include "wire/messages.h"

namespace towline {

/// The memory of one lease. Any thread may read it, with a pass of its gate.
struct LeasedMemory {
  /// `on_quiet` runs on the last thread to leave a gate that was closed while it was inside.
  LeasedMemory(Layout lent, std::function<void()> on_quiet, std::function<void(const Error&)> on_unreadable)
      : layout(std::move(lent)), gate(std::move(on_quiet)), on_failure(std::move(on_unreadable)) {}

  const Layout layout;
  Gate gate;
  /// For a thread that cannot read it, and holds no lock. That ends this lease, and no other.
  const std::function<void(const Error&)> on_failure;
  /// Set once a read has failed. The reader then waits for the Deny, which has the cause.
  std::atomic<bool> is_unreadable = false;
  /// The bytes that are written, from the first. Less than all only while an item grows.
  std::atomic<std::uint64_t> ready = layout.size();
  /// The driver-mapped parts that neighbours can map, and then all that the reader may ask for files of. Both
  /// are set before an endpoint can find the memory.
  ExportMap shareable;
  ExportSet by_file;
};

/// All that the executor asks of the network and the transports. A node has the real ones, and the simulator
/// its own. Calls come under the node's lock, so none may block, end a transfer or call the engine back,
/// except to say that a dial has failed or a session has closed.
class Backend : public protocol::Outbox {
 public:
  using SessionId = protocol::SessionId;

  /// Answered by `Engine::opened` or `Engine::dial_failed`.
  virtual void dial(const std::string& address) = 0;
  /// Sends the frames that were left in the outboxes.
  virtual void flush() = 0;
  /// Closes the session's connections, after sending what can be sent. No call names the session afterwards,
  /// but for `close_lease`. It is trouble if this node has given up on the peer.
  virtual void hang_up(SessionId session, const Error& why, bool is_trouble) = 0;

  /// Opens memory to a reader, and writes into `grant` how that reaches it. Not for an inline payload.
  virtual void open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                          wire::Abilities reader, wire::Grant& grant) = 0;
  /// After this the reader cannot succeed with bytes that it has yet to read. The executor closes the gate.
  virtual void close_lease(protocol::RemoteRequestId lease) = 0;

  /// Starts to move what is ready of a grant that is not inline, and is called again when more is. Throws
  /// kRefused if it is out of bounds.
  virtual void fetch(SessionId session, const wire::Grant& grant,
                     const std::shared_ptr<Transfer>& transfer) = 0;
  /// A transfer from that session has succeeded.
  virtual void on_fetched(SessionId /*session*/, const wire::Grant& /*grant*/, const Transfer& /*transfer*/) {
  }
  /// A transfer has failed on `route`. True if it is worth fetching again, with a grant that names no route.
  virtual bool fall_back(SessionId session, Route route, const Error& why) = 0;
  /// Runs a copy or a checksum within this process, also once the node has hung up on all its peers.
  virtual void submit(const std::shared_ptr<const CopyJob>& job) = 0;
  /// Has another thread do work for that session that asks a GPU's driver.
  virtual void offload(SessionId session, std::function<void()> work) = 0;
};

}  // namespace towline
