#include "transport/cuda_ipc/gpu_server.h"

#include "memory/cuda/own_memory.h"

namespace towline {

Endpoint::Wait GpuServer::poll(Time now) {
  const bool has_answered = answer_share();
  Wait wait = StagingServer::poll(now);
  if (!has_answered && !has_offloaded()) wait.for_room = true;
  return wait;
}

void GpuServer::on_message(wire::Message&& message) {
  const auto* share = std::get_if<wire::Share>(&message);
  if (share == nullptr) return StagingServer::on_message(std::move(message));
  if (exporting_ || files_ || share->wanted.size() > wire::kMostSharedFiles)
    malformed("a request for files came out of turn");
  const auto reservation = std::dynamic_pointer_cast<const cuda::Reservation>(granted(*share));
  if (!reservation) return answer(wire::Shared{});
  exporting_ = {*this, [reservation, wanted = share->wanted] {
                  return reservation->files(wanted, wire::kMostSharedFiles);
                }};
}

std::shared_ptr<const Export> GpuServer::granted(const wire::Share& share) const {
  for (const auto& [key, ring] : rings()) {
    if (ring && ring->is_ready() && ring->exported()->id == share.region) return ring->exported();
  }
  const LeaseIndex::Found lease = node().leases.find({session(), share.request}, {});
  if (!lease.memory) return nullptr;
  const ExportSet& exports = lease.memory->by_file;
  const auto found = std::ranges::find(exports, share.region, &Export::id);
  return found != exports.end() ? *found : nullptr;
}

bool GpuServer::answer_share() {
  wire::Shared shared;
  bool is_pending = false;
  const Outcome problem = attempt([&] {
    if (exporting_.is_done()) files_ = exporting_.take();
    if (!files_) return;
    std::vector<int> numbers;
    for (const cuda::Reservation::File& one : *files_) numbers.push_back(one.file.get());
    is_pending = !is_between_replies() || !send_files(wire::Marker::kFiles, numbers);
    for (const cuda::Reservation::File& one : *files_) shared.buffers.push_back(one.addresses);
  });
  if (is_pending || (!problem && !files_)) return !is_pending;
  if (problem) shared = {.problem = problem->code() == Code::kExpired ? "" : problem->what()};
  files_.reset();
  answer(std::move(shared));
  return true;
}

StagingRing::Make GpuServer::ring_maker(int device, bool on_host) {
  if (on_host || node().isolate) fail(Code::kUnavailable, "this memory is not staged on a GPU");
  return [device](std::uint64_t bytes) {
    const cuda::Allocation memory = about("no ring can be made for memory that is not exported",
                                          [&] { return cuda::allocate_own(device, bytes); });
    return StagingRing::Memory{memory.owner, cuda::export_fixed(memory.addresses, device)};
  };
}

}  // namespace towline
