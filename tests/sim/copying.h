// The transports, as threads that stay a while inside the real gates and then copy real bytes.
#pragma once

#include "network.h"

namespace towline::sim {

/// Has a thread do a copy or a sum within the process.
void run_job(Process& process, const std::shared_ptr<const CopyJob>& job);

/// Has threads read what is ready of a loan. They spend `pause` before each chunk, outside the gate.
void read_loan(End& end, wire::Route route, const std::shared_ptr<Loan>& loan,
               const std::shared_ptr<Transfer>& transfer, Duration pause);

}  // namespace towline::sim
