// The transports, as threads that each move a page at a time through the real `Transfer` and `Gate`.
#pragma once

#include "memory.h"
#include "network.h"
#include "transport/transfer.h"

namespace towline::sim {

/// What has become of a write by address.
struct WriteFate {
  bool has_landed = false;
  bool has_ended = false;
};

/// Memory that a source has opened to one reader.
struct Loan {
  Loan(const Span& lent, std::shared_ptr<WriteFate> fate, std::function<void()> on_recalled)
      : source(lent), offered(lent.read()), write(std::move(fate)), gate(std::move(on_recalled)) {}

  Span source;
  Pages offered;
  std::shared_ptr<WriteFate> write;
  /// Closed by the recall, which is also when a lease's word is cleared.
  Gate gate;
  /// Its operation has been forgotten.
  bool is_over = false;
  /// Called if the source's GPU fails. Empty if it is not to.
  std::function<void()> on_failure{};
};

/// One payload on its way into a destination.
class Copy : public std::enable_shared_from_this<Copy> {
 public:
  struct Plan {
    Process& process;
    /// Null for a copy within the process.
    End* end;
    wire::Route route;
    Loan& loan;
    Span destination;
    /// Spent before each page, outside the gate.
    Duration pause;
    bool needs_permit;
  };

  /// `on_end` runs as an event of the plan's process.
  Copy(Plan plan, const Transfer::OnEnd& on_end);

  void start();
  bool stop() { return transfer_.stop(); }
  /// The operation's status has been reported, or its memory let go.
  void mark_over() { is_over_ = true; }

  /// The same for a payload that came inside its message. Throws if the permit has lapsed.
  void land_inline();

 private:
  void next();
  void fetch(Range page);
  void land(Range page, std::optional<std::uint64_t> carried);
  bool is_permitted() const;
  void store(std::uint64_t page, std::uint64_t value, Time entered);
  void conclude();

  Plan plan_;
  Transfer transfer_;
  Pages stored_;
  bool is_over_ = false;
};

}  // namespace towline::sim
