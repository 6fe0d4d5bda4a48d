#include "node/data_connections.h"

#include "base/options.h"
#include "base/safeguard.h"
#include "transport/cuda_ipc/gpu_reader.h"
#include "transport/cuda_ipc/gpu_server.h"
#include "transport/verbs/endpoints.h"

namespace towline {
namespace {

using wire::Purpose;

// After these many, the path counts as unable to carry data.
constexpr unsigned kMostFruitlessRounds = 8;
// A proxy that restarts turns connections away for a moment. The pauses double, and add up to 2.5 s.
constexpr Duration kFirstRetryPause = std::chrono::milliseconds(10);
constexpr Duration kLastRetryPause = 128 * kFirstRetryPause;

Error data_connection_failed(const Error& why) {
  return make_error(Code::kPeerLost, Reason::kConnectionLost, "a data connection failed: ", why);
}

}  // namespace

DataConnections::~DataConnections() {
  close(reading_);
  close(serving_);
}

void DataConnections::fetch(wire::RequestId request, const std::shared_ptr<Transfer>& transfer,
                            std::shared_ptr<const TransferPlan> plan) {
  if (!queue_) {
    // Copies between GPUs share no link with other sessions.
    const auto intake = purpose() == Purpose::kGpu ? std::make_shared<Intake>() : context_.resources->intake;
    queue_ = std::make_shared<ChunkQueue>(intake, peer_.session, peer_.transport, peer_.round_trip);
  }
  queue_->add(request, transfer, std::move(plan));
  if (!reading_.is_open) start_reading();
}

Purpose DataConnections::purpose() const {
  return peer_.transport == Transport::kRdma ? Purpose::kRdma : on_one_host_;
}

// The peer waits for connections that are still being opened, and those get the new fabric anyway.
void DataConnections::restart() {
  close_endpoints(serving_);
  queue_ && queue_->has_work() ? start_reading() : close(reading_);
}

void DataConnections::start_reading() {
  close(reading_);
  ++reading_.number;
  const std::uint32_t count = purpose() == Purpose::kStream ? context_.options.streams : 1;
  peer_.dialled ? connect(reading_, count)
                : owner_.send(peer_.session, wire::WantConnections{count, reading_.number, purpose()});
  reading_.is_open = true;
}

void DataConnections::on_wanted(const wire::WantConnections& want) {
  if (!peer_.dialled || want.count > kMaxStreams || want.round <= serving_.number) {
    malformed("a request for data connections came out of turn, or is for too many");
  }
  close(serving_);
  serving_.number = want.round;
  connect(serving_, want.count);
}

void DataConnections::connect(Round& round, std::uint32_t count, Duration pause) {
  if (round.attempts.empty()) shortfall_.clear();
  round.attempts.reserve(round.attempts.size() + count);
  for (std::uint32_t made = 0; made < count; ++made, ++round.opening) {
    round.attempts.push_back(context_.connector.connect(
        peer_.dialled.value(),
        {.ticket = peer_.ticket,
         .address = context_.address,
         .serves = &round == &serving_,
         .round = round.number,
         .purpose = purpose()},
        [this, &round](const Outcome& problem, net::Connected&& connected) {
          // Copied, as the end of the session takes this object with it.
          Owner& owner = owner_;
          const protocol::SessionId session = peer_.session;
          const std::uint32_t number = round.number;
          const Purpose own = on_one_host_;
          const Outcome fatal = attempt([&] { on_connected(round, problem, connected.stream); });
          if (fatal && owner.after_last_words(session, own) != nullptr && round.number == number)
            owner.give_up(session, *fatal);
        },
        pause));
  }
}

// The session goes on while one connection of the round may yet work.
void DataConnections::on_connected(Round& round, Outcome problem, net::Stream& stream) {
  --round.opening;
  const bool has_connected = !problem;
  if (has_connected)
    problem = attempt([&] { add(round, make_endpoint(round, std::move(stream), purpose()), purpose()); });
  if (!problem) return;
  shortfall_ = problem->what();
  const bool is_shortage = problem->code() == Code::kUnavailable && !is_unreachable(*problem);
  if (is_shortage)
    context_.warn_of_shortage(cat("cannot open all data connections to ", peer_.name, ": ", shortfall_));
  // If this one has found no worker, neither will the others.
  if ((round.opening > 0 && !has_connected) || !round.endpoints.empty()) return;
  if (is_shortage) fail(Code::kUnavailable, "cannot open a data connection: ", *problem);
  // One that was not answered has taken long enough.
  const bool may_pass = problem->code() != Code::kTimeout || round.pause < 2 * kFirstRetryPause;
  if (round.pause >= kLastRetryPause || !may_pass || TOWLINE_WITHOUT(retrying_connections))
    throw data_connection_failed(*problem);
  connect(round, 1, round.pause = std::max(2 * round.pause, kFirstRetryPause));
}

void DataConnections::admit(net::Accepted& accepted, wire::Welcome welcome) {
  const wire::Hello& hello = accepted.hello;
  Round& round = hello.serves ? reading_ : serving_;
  if (!hello.serves && hello.round > serving_.number) {
    close(serving_);
    serving_.number = hello.round;
  }
  if (hello.round != round.number || (hello.serves && !reading_.is_open))
    malformed("this data connection was not asked for");
  std::erase_if(round.endpoints, [](const auto& endpoint) { return endpoint.expired(); });
  if (round.endpoints.size() >= kMaxStreams)
    fail(Code::kRefused, Reason::kLimit, "a session may have at most ", kMaxStreams,
         " data connections each way");
  // The dialer probes RDMA before the session has chosen it.
  const Purpose own = !hello.serves && hello.purpose == Purpose::kRdma ? Purpose::kRdma : purpose();

  // The endpoint sends the welcome, so a connection that has been welcomed has a worker.
  const auto endpoint = make_endpoint(round, std::move(accepted.stream), own);
  const Outcome problem = attempt([&] {
    endpoint->connection().queue(std::move(welcome));
    add(round, endpoint, own);
  });
  if (!problem) return;
  accepted.stream = std::move(endpoint->connection().stream());
  throw Error(*problem);
}

std::shared_ptr<StreamEndpoint> DataConnections::make_endpoint(const Round& round, net::Stream stream,
                                                               Purpose purpose) const {
  const auto& node = context_.resources;
  const protocol::SessionId session = peer_.session;
  if (&round == &serving_) {
    if (purpose == Purpose::kRdma)
      return verbs::make_server(context_.fabric, std::move(stream), node, session);
    if (purpose == Purpose::kGpu) return std::make_shared<GpuServer>(std::move(stream), node, session);
    return std::make_shared<StreamServer>(std::move(stream), node, session);
  }
  if (purpose == Purpose::kRdma)
    return verbs::make_reader(peer_.rdma, std::move(stream), node, session, queue_);
  if (purpose == Purpose::kGpu) return std::make_shared<GpuReader>(std::move(stream), node, session, queue_);
  return std::make_shared<StreamClient>(std::move(stream), node, session, queue_);
}

// The end that serves reports no loss: its reader sees that too, and alone knows what is missing.
void DataConnections::add(Round& round, const std::shared_ptr<StreamEndpoint>& endpoint, Purpose purpose) {
  Worker::OnBroken on_broken;
  if (&round == &reading_) {
    on_broken = [enter = context_.enter, &owner = owner_, session = peer_.session, own = on_one_host_,
                 number = round.number](const Error& why) {
      enter([&] {
        DataConnections* self = owner.after_last_words(session, own);
        if (self == nullptr) return;
        if (const Outcome fatal = attempt([&] { self->on_lost(number, why); }))
          owner.give_up(session, *fatal);
      });
    };
  }
  round.endpoints.reserve(round.endpoints.size() + 1);
  purpose == Purpose::kRdma ? context_.workers.add_to_first(endpoint, on_broken)
                            : context_.workers.add(endpoint, on_broken, round.endpoints);
  round.endpoints.push_back(endpoint);
  if (&round != &reading_ || !loss_) return;
  ++context_.connections_replaced;
  attempt([&] {
    context_.warn_of_replacement(cat(context_.address, " has replaced its data connections to ", peer_.name,
                                     ", as one failed: ", loss_->what()));
  });
}

// Silence is paced by its own timer, and may be a source whose GPU is busy. So it never ends the session.
void DataConnections::on_lost(std::uint32_t round, const Error& why) {
  if (round != reading_.number || !reading_.is_open) return;
  const bool has_work = queue_->has_work();
  const std::uint64_t chunks = queue_->chunks_completed();
  if (std::exchange(chunks_at_loss_, chunks) != chunks) fruitless_rounds_ = 0;
  if (has_work && why.code() != Code::kTimeout) ++fruitless_rounds_;
  if (why.code() == Code::kRefused || fruitless_rounds_ >= kMostFruitlessRounds ||
      TOWLINE_WITHOUT(replacing_connections))
    throw data_connection_failed(why);
  loss_ = why;
  has_work ? start_reading() : close(reading_);
}

void DataConnections::close(Round& round) {
  for (const std::uint64_t attempt : round.attempts) context_.connector.cancel(attempt);
  close_endpoints(round);
  round = {round.number};
}

void DataConnections::close_endpoints(Round& round) {
  for (const auto& endpoint : std::exchange(round.endpoints, {})) {
    if (const auto alive = endpoint.lock()) alive->close();
  }
}

}  // namespace towline
