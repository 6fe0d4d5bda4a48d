// The transports, as threads that stay a while inside the real gates and then copy real bytes.
#pragma once

#include "network.h"

namespace towline::sim {

/// Has a thread do a copy or a sum within the process.
void run_job(Process& process, const std::shared_ptr<const CopyJob>& job);

/// Reads what is ready of a loan, one unit at a time: over a lane, or from the source's own pages.
class Reader : public std::enable_shared_from_this<Reader> {
 public:
  /// `pause` is spent before each chunk, outside the gate.
  Reader(End& end, wire::Route route, std::shared_ptr<Loan> loan, std::shared_ptr<Transfer> transfer,
         Duration pause);

  /// Sets one thread to work, until nothing is left to claim.
  void next();

 private:
  void ask(Range chunk);
  void serve(Range chunk);
  /// Without `carried`, the bytes come from lent pages.
  void land(Range chunk, const std::optional<std::string>& carried);
  std::string read_source(Range chunk) const;
  Outcome confirm() const;

  End& end_;
  Process& process_;
  Process& source_;
  const wire::Route route_;
  const std::shared_ptr<Loan> loan_;
  const std::shared_ptr<Transfer> transfer_;
  const Duration pause_;
};

}  // namespace towline::sim
