#include "links.h"

#include "base/overloaded.h"
#include "catalogue.h"
#include "copying.h"
#include "process.h"
#include "wire/frame.h"

namespace towline::sim {
namespace {

Duration timeout_of(const Process& process) { return to_duration(process.host().options.peer_timeout, ""); }

std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

}  // namespace

Links::Links(Process& process)
    : process_(process),
      schedule_(process.schedule()),
      network_(process.network()),
      peer_timeout_(timeout_of(process)),
      has_named_ranks_(!process.host().options.ranks_later) {}

protocol::Engine::Contact Links::accept(End& end) {
  add_session(end);
  process_.turn([&] { process_.engine().accepted(end.session, timeout_of(*end.far->process)); });
  return {.incarnation = process_.incarnation(),
          .ranks = has_named_ranks_ ? process_.host().options.ranks : std::vector<std::string>(),
          .ranks_later = !has_named_ranks_,
          .clock = protocol::to_wire(process_.clock()),
          .host = process_.host().machine};
}

void Links::open(End& end, protocol::Engine::Contact contact) {
  add_session(end);
  contact.session = end.session;
  process_.turn(
      [&] { process_.engine().opened(end.address, std::move(contact), timeout_of(*end.far->process)); });
  read_soon(end);
}

void Links::add_session(End& end) {
  end.session = ++last_session_;
  end.heard = process_.clock();
  sessions_.emplace(end.session, &end);
}

void Links::dial(const std::string& address) {
  if (process_.is_alive()) network_.dial(process_, address);
}

void Links::dial_failed(Duration delay, const std::string& address, const Error& why) {
  process_.later(delay, [=, this] {
    process_.turn([&] { process_.engine().dial_failed(address, why, why.code() == Code::kRefused); });
  });
}

void Links::read_soon(End& end) {
  process_.is_frozen() ? process_.later(0s, [this, &end] { read(end); }) : read(end);
}

// Several frames may come in one turn, before any action of the first has been carried out.
void Links::read(End& end) {
  if (end.session == 0 || end.arrived == 0) return;
  protocol::Engine& engine = process_.engine();
  process_.turn([&] {
    end.heard = process_.clock();
    engine.heard(end.session);
    for (; end.arrived > 0; --end.arrived, end.inbox.pop_front()) {
      if (end.inbox.front().empty()) {
        engine.closed(end.session, Error(Code::kPeerLost, "the peer closed the connection"));
      } else if (engine.is_open(end.session)) {
        receive(end, wire::decode(end.inbox.front()));
      }
    }
  });
}

void Links::receive(const End& end, wire::Message message) {
  if (std::holds_alternative<wire::Introduce>(message))
    return process_.engine().introduced(end.session, end.far->process->host().address(), {});
  std::optional<protocol::Filter> filter;
  if (const auto* cancel = std::get_if<wire::Cancel>(&message))
    filter = {unless_empty(cancel->key), unless_empty(cancel->group)};
  process_.engine().received(end.session, std::move(message));
  if (filter) process_.state().sweep({}, nullptr, [this, filter] { process_.on_cancel(*filter); });
}

void Links::name_ranks() {
  has_named_ranks_ = true;
  for (const auto& [session, end] : sessions_) {
    if (end->address.empty()) wire::encode(wire::Roster{process_.host().options.ranks}, end->outbox);
  }
}

void Links::introduce(SessionId session) {
  End& end = *sessions_.at(session);
  if (!std::exchange(end.has_introduced, true)) wire::encode(wire::Introduce{}, end.outbox);
}

void Links::flush() {
  for (const auto& [session, end] : sessions_) {
    for (std::string_view rest = end->outbox; !rest.empty() && process_.is_alive();) {
      const std::string_view frame = rest.substr(0, wire::frame_size(rest, wire::kMaxFrame).value());
      rest.remove_prefix(frame.size());
      const Outcome problem = attempt([&] { check_sent(*end, wire::decode(frame)); });
      require(!problem, "a node's frames can be read");
      network_.send(*end, std::string(frame));
    }
    end->outbox.clear();
  }
}

void Links::check_sent(const End& end, const wire::Message& message) {
  if (std::holds_alternative<wire::Heartbeat>(message)) return;
  const Process& peer = *end.far->process;
  if (schedule_.traces()) {
    schedule_.trace(process_.host().address(), " sends type ", message.index() + 1, " to ",
                    peer.host().address(), " in session ", end.session);
  }
  if (const auto* goodbye = std::get_if<wire::Goodbye>(&message)) {
    require(goodbye->code == Code::kPeerLost || goodbye->code == Code::kExpired,
            "honest nodes find no fault in each other, but one says: ", goodbye->message);
    if (goodbye->code == Code::kExpired) process_.check_verdict(process_.clock() - end.heard);
  }
  if (const auto* progress = std::get_if<wire::Progress>(&message); progress != nullptr && progress->bypasses)
    schedule_.saw("a hop was bypassed");
  const auto* written = std::get_if<wire::Written>(&message);
  if (written != nullptr && written->why && written->why->reason() == Reason::kPermitLapsed)
    schedule_.saw("a write's permit lapsed");
  const OpId op = std::visit(Overloaded{[](const wire::Get& get) { return get.request; },
                                        [](const wire::Read& asked) { return asked.request; },
                                        [](const wire::Write& write) { return write.request; },
                                        [](const wire::Announce& announce) { return announce.push; },
                                        [](const auto& /*other*/) { return OpId{0}; }},
                             message);
  require(op == 0 ||
              asked_.try_emplace({op, end.address}, peer.incarnation()).first->second == peer.incarnation(),
          "promise 5: what was meant for one process reaches no later one");
}

void Links::hang_up(SessionId session, const Error& why, bool /*is_trouble*/) {
  if (!process_.is_alive()) return;
  flush();
  End& end = *sessions_.at(session);
  schedule_.trace(process_.host().address(), " hangs up session ", session, ": ", why.what());
  require(!process_.host().was_calm_with(end.far->process->host(), end.dialled_at),
          "promise 4: a live peer keeps its session");
  network_.close(end, false);
  sessions_.erase(session);
  has_lost_ = true;
}

void Links::close_all(bool silent) {
  for (const auto& [session, end] : sessions_) network_.close(*end, silent);
}

void Links::check_silences() const {
  const Duration limit = peer_timeout_ + 5ms;
  if (schedule_.now() - process_.thaws_at() < limit) return;
  for (const auto& [session, end] : sessions_)
    require(Clock::now() - end->heard < limit, "promise 4: a silent peer is dropped at peer_timeout");
}

void Links::open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                       wire::Abilities /*reader*/, wire::Grant& grant) {
  require(sessions_.contains(lease.session), "promise 5: only an open session is lent anything");
  const bool is_spared = grant.manifest && grant.manifest->metadata.ends_with(kSparedMark);
  protocol::State& state = process_.state();
  const protocol::Operation* offer =
      state.leases.all.find(state.peers.session(lease.session)->leases.at(lease.request))->offer;
  const bool is_relayed = offer != nullptr && offer->verb == protocol::Verb::kRelay;
  if (!is_spared && schedule_.one_in(60)) fail(Code::kUnavailable, "the memory cannot be exported");
  open_loans_[lease] = sessions_.at(lease.session)->loans[lease.request] =
      std::make_shared<Loan>(Loan{memory, is_spared, is_relayed});
  const bool is_pooled = memory->layout.lies_within(process_.state().items.pool()->addresses());
  if (schedule_.one_in(2)) grant.route = is_pooled ? wire::Route::kMapped : wire::Route::kAttach;
}

void Links::close_lease(protocol::RemoteRequestId lease) {
  if (const auto loan = open_loans_.extract(lease)) loan.mapped()->is_open = false;
}

void Links::fetch(SessionId session, const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) {
  End& end = *sessions_.at(session);
  const std::shared_ptr<Loan>& loan = end.far->loans.at(grant.request);
  Duration pause = !loan->is_spared && schedule_.one_in(3) ? schedule_.any_scale(400ms) : 0s;
  if (const auto slow = process_.pauses.find(grant.request); slow != process_.pauses.end())
    pause = slow->second;
  read_loan(end, grant.route, loan, transfer, pause);
}

bool Links::fall_back(SessionId /*session*/, Route route, const Error& why) {
  if (route != Route::kAttach || why.code() != Code::kUnavailable) return false;
  schedule_.saw("a transfer fell back");
  return true;
}

void Links::submit(const std::shared_ptr<const CopyJob>& job) { run_job(process_, job); }

}  // namespace towline::sim
