#include "transport/rdma/reader.h"

#include "memory/copy.h"
#include "memory/cuda/driver.h"
#include "transport/blocking_stream.h"
#include "transport/rdma/rails.h"
#include "transport/tcp/stream_carrier.h"

namespace towline::rdma {
namespace {

using Result = Rails::Result;

constexpr std::uint64_t kChunk = wire::kStageBytes * wire::kStageSlots;
static_assert(kChunk <= wire::kMaxFetchBytes);
constexpr std::uint64_t kBounceBytes = kMiB;
// Bound the tries of a chunk on rails that pass their probes and then fail.
constexpr int kDirectTries = 2;
constexpr int kMostTries = 4;

const Plan& plan_of(const Errand& errand) { return dynamic_cast<const Plan&>(*errand.plan); }

template <class Answer>
Answer hear(const BlockingStream& lane, const Deadline& patience) {
  return net::expect<Answer>(receive_frame(lane, patience, nullptr, wire::kMaxRdmaFrame));
}

template <class Answer>
Answer ask(const BlockingStream& lane, const Deadline& patience, wire::Message question) {
  lane.send_all(wire::encode(std::move(question)), patience);
  return hear<Answer>(lane, patience);
}

std::unique_ptr<Rails> survey(Path& path, const BlockingStream& lane, const Deadline& patience) {
  return std::make_unique<Rails>(
      path, ask<wire::Ports>(lane, patience, wire::Survey{}),
      [&lane, patience](const wire::Join& join) { return ask<wire::Joined>(lane, patience, join); });
}

// Carries one chunk at a time, so its socket is quiet whenever a rail must be joined. The other lanes keep
// the NICs busy in between.
class Reader {
 public:
  Reader(Path& path, const BlockingStream& lane, const Signal& stop)
      : path_(path), lane_(lane), patience_{stop}, stream_(stream_carrier(lane, stop)) {}

  void run(const Errand& errand) {
    Transfer& transfer = *errand.transfer;
    Result result = has_rails() ? carry(errand) : Result::kNoRail;
    if (result == Result::kNoRail) result = detour(errand);
    if (result != Result::kDone || transfer.gate().is_closed() || !transfer.landed(errand.chunk)) return;
    const auto& lent = plan_of(errand).lent;
    if (!lent || confirm(errand, lent->lease)) transfer.end(std::nullopt);
  }

  void mend() {
    if (rails_) rails_->mend();
  }

 private:
  bool has_rails() {
    const Outcome problem = attempt([&] {
      if (!rails_) rails_ = survey(path_, lane_, patience_);
    });
    if (problem && problem->code() != Code::kUnavailable) throw Error(*problem);
    if (problem) path_.set_buffer_problem(problem->what());
    return !problem;
  }

  // Where there is no TCP to turn to, a chunk that finds all rails lost tries them once more.
  Result carry(const Errand& errand) {
    if (const auto& lent = plan_of(errand).lent) rails_->check(lent->reach);
    bool may_forgive = path_.is_required();
    for (int failures = 0; failures < kMostTries;) {
      if (failures >= kDirectTries) plan_of(errand).is_suspect = true;
      const std::optional<Result> result = try_the_best_way(errand);
      if (errand.transfer->gate().is_closed()) return Result::kStopped;
      if (result && *result != Result::kNoRail) return *result;
      if (!result && !may_forgive) break;
      if (!result) rails_->forgive();
      failures += result ? 1 : 0;
      may_forgive = false;
    }
    return Result::kNoRail;
  }

  // Nothing if there is no way. A NIC that lacks the key to some memory may still reach a buffer.
  std::optional<Result> try_the_best_way(const Errand& errand) {
    const Plan& plan = plan_of(errand);
    for (const bool staged : {false, true}) {
      for (const bool bounced : {false, true}) {
        if ((!staged && !plan.lent) || (!bounced && plan.cover.empty()) ||
            (plan.is_suspect && !(staged && bounced)))
          continue;
        const Buffer* bounce = bounced ? buffer_for(errand.transfer->destination().device()) : nullptr;
        if (bounced && bounce == nullptr) continue;
        const Distances distances{bounced ? bounce->enrolment.distances : plan.destination_reach.distances,
                                  staged || !plan.lent ? ring_distances_ : plan.lent->reach.distances};
        if (!rails_->prepare(distances, [&] { return !errand.transfer->gate().is_closed(); })) continue;
        if (staged || !plan.lent) return read_staged(errand, bounce);
        return land({plan.lent->layout, errand.chunk.offset, plan.lent->reach}, errand, errand.chunk, bounce);
      }
    }
    return std::nullopt;
  }

  // The source fills the later slots while the first are read.
  std::optional<Result> read_staged(const Errand& errand, const Buffer* bounce) {
    std::vector<Range> parts;
    std::string questions;
    for (std::uint64_t at = errand.chunk.offset; at < errand.chunk.end(); at += wire::kStageBytes) {
      const Range part{at, std::min(wire::kStageBytes, errand.chunk.end() - at)};
      wire::encode(wire::Stage{errand.request, part, static_cast<std::uint32_t>(parts.size())}, questions);
      parts.push_back(part);
    }
    lane_.send_all(questions, patience_);
    errand.transfer->note_route(Route::kRdmaStaged);

    std::optional<Result> result = Result::kDone;
    for (const Range part : parts) {
      const auto staged = hear<wire::Staged>(lane_, patience_);
      if (result != Result::kDone) continue;
      if (!staged.problem.empty()) {
        path_.set_buffer_problem("at the peer, " + printable(staged.problem));
        result.reset();
      } else if (!accept(*errand.transfer, staged.answer)) {
        result = Result::kStopped;
      } else {
        rails_->check(staged.reach);
        ring_distances_ = staged.reach.distances;
        const Layout slot = Layout::of_pieces({{staged.reach.windows.front().addresses.offset, part.length}});
        result = land({slot, 0, staged.reach}, errand, part, bounce);
      }
    }
    if (result == Result::kDone && bounce != nullptr) path_.set_buffer_problem({});
    return result;
  }

  // Reads `part` of the payload, which `from` starts with.
  Result land(Side from, const Errand& errand, Range part, const Buffer* bounce) {
    const Guarded destination = destination_of(*errand.transfer);
    Result result = Result::kStopped;
    const wire::Answer touched = destination.touch([&] {
      if (bounce != nullptr) {
        result = land_through(*bounce, from, destination, part);
        return;
      }
      result = rails_->read(from, {destination.layout, part.offset, plan_of(errand).destination_reach},
                            part.length, destination.gate);
      flush(plan_of(errand).cover);
    });
    return touched == wire::Answer::kHeld ? result : Result::kStopped;
  }

  Result land_through(const Buffer& bounce, Side from, const Guarded& destination, Range part) {
    const Layout buffer = Layout::of_pieces({bounce.addresses({0, kBounceBytes})});
    const wire::Reach reach = bounce.reach({0, kBounceBytes}, &Key::local);
    for (std::uint64_t done = 0; done < part.length; done += kBounceBytes) {
      const Range piece{part.offset + done, std::min(kBounceBytes, part.length - done)};
      const Result result = rails_->read({from.layout, from.offset + done, from.reach}, {buffer, 0, reach},
                                         piece.length, destination.gate);
      if (result != Result::kDone) return result;
      if (!Gate::Pass{destination.gate}) return Result::kStopped;
      scatter(bounce.memory.get(), destination.layout, piece, destination.gate.deadline());
    }
    return Result::kDone;
  }

  static void flush(const ExportSet& cover) {
    int flushed = kHost;
    for (const auto& one : cover) {
      if (one->device == kHost || one->device == flushed) continue;
      flushed = one->device;
      cuda::driver().flush_nic_writes(flushed);
    }
  }

  Result detour(const Errand& errand) {
    Transfer& transfer = *errand.transfer;
    if (path_.is_required()) {
      transfer.end(make_error(Code::kUnavailable,
                              "transport is rdma, and no way over RDMA works: ", path_.problems()));
      return Result::kStopped;
    }
    transfer.note_route(Route::kStream);
    const wire::Fetch fetch{errand.request, errand.chunk.offset, errand.chunk.length};
    lane_.send_all(wire::encode(fetch), patience_);
    return accept(transfer, stream_->receive(destination_of(transfer), fetch)) ? Result::kDone
                                                                               : Result::kStopped;
  }

  // Follows the last byte of all lanes. If it is false, the transfer has ended.
  bool confirm(const Errand& errand, Lease lease) {
    Transfer& transfer = *errand.transfer;
    std::uint64_t stamp = 0;
    Result result = rails_ ? Result::kStopped : Result::kNoRail;
    if (rails_)
      destination_of(transfer).touch([&] { result = rails_->read_word(lease.word, stamp, transfer.gate()); });
    if (result == Result::kNoRail)
      return accept(transfer, ask<wire::Staged>(lane_, patience_, wire::Stage{errand.request}).answer);
    return result == Result::kDone &&
           accept(transfer,
                  stamp == lease.stamp && stamp != 0 ? wire::Answer::kHeld : wire::Answer::kLeaseEnded);
  }

  // Null if the NICs take no more memory.
  const Buffer* buffer_for(int device) {
    Buffer& buffer = device == kHost ? plain_bounce_ : pinned_bounce_;
    if (buffer.memory) return &buffer;
    const Outcome problem = attempt([&] { buffer = path_.fabric().buffer(device, kBounceBytes, false); });
    if (problem) path_.set_buffer_problem(problem->what());
    return problem ? nullptr : &buffer;
  }

  Path& path_;
  const BlockingStream& lane_;
  Deadline patience_;
  /// These outlast the rails that write to them.
  Buffer plain_bounce_;
  Buffer pinned_bounce_;
  std::unique_ptr<Rails> rails_;
  std::unique_ptr<Carrier> stream_;
  std::vector<std::uint8_t> ring_distances_;
};

}  // namespace

Plan::Plan(const wire::Grant& grant, const Layout& destination, const RegionTable& regions, bool isolate) {
  if (grant.route == wire::Route::kRdma && !isolate) {
    lent = Lent{Layout(grant.segments), reach_of(grant.keys), {grant.word, grant.stamp}};
    if (lent->layout.size() != destination.size())
      fail(Code::kRefused, "the peer granted memory of the wrong size");
  }
  if (destination.is_fine()) return;
  cover = regions.exports(destination, Export::Kind::kVerbs, Right::kWrite);
  destination_reach = reach_of(cover);
}

void run_errands(Errands& errands, Path& path, const BlockingStream& lane, const Signal& stop) {
  Reader reader(path, lane, stop);
  while (true) {
    if (const std::optional<Errand> errand = errands.next(kChunk, true)) reader.run(*errand);
    reader.mend();
  }
}

void probe(Path& path, const BlockingStream& lane, const Deadline& patience,
           const std::function<void()>& on_wait) {
  bool works = false;
  const Outcome problem = attempt([&] {
    works = survey(path, lane, patience)->prepare({}, [&] {
      on_wait();
      return !patience.stop.is_raised() && Clock::now() < patience.deadline;
    });
  });
  if (problem && problem->code() != Code::kTimeout) throw Error(*problem);
  if (patience.stop.is_raised()) fail(Code::kCancelled, "the node was closed");
  if (works) return;
  fail(Code::kUnavailable,
       "no READ from the peer works; check the fabric with ib_read_bw, or choose NICs with device_name and "
       "gid_index. ",
       path.problems());
}

}  // namespace towline::rdma
