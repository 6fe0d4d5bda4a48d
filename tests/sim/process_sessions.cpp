// What node/network.cpp does, on simulated connections.
#include "process.h"
#include "protocol/peer_clock.h"
#include "wire/frame.h"

namespace towline::sim {
namespace {

Duration timeout_of(const End& end) { return to_duration(end.far->process->host().options.peer_timeout, ""); }

}  // namespace

protocol::Peers::Contact Process::accept(End& end) {
  add_session(end);
  turn([&] { engine_.accepted(end.session, timeout_of(end)); });
  return {.incarnation = incarnation_,
          .ranks = has_named_ranks_ ? host_.options.ranks : std::vector<std::string>(),
          .ranks_later = !has_named_ranks_,
          .clock = protocol::to_wire(clock())};
}

void Process::open(End& end, const std::string& address, protocol::Peers::Contact contact) {
  add_session(end);
  contact.session = end.session;
  turn([&] { engine_.opened(address, std::move(contact), timeout_of(end)); });
  read_soon(end);
}

void Process::dial_failed(Duration delay, const std::string& address, const Error& why) {
  later(delay, [=, this] { turn([&] { engine_.dial_failed(address, why, why.code() == Code::kRefused); }); });
}

void Process::read_soon(End& end) {
  is_frozen() ? later(0s, [this, &end] { read(end); }) : read(end);
}

void Process::name_ranks() {
  has_named_ranks_ = true;
  for (const auto& [session, end] : sessions_) {
    if (end->address.empty()) send(session, wire::Roster{host_.options.ranks});
  }
}

void Process::add_session(End& end) {
  end.session = ++last_session_;
  end.heard = clock();
  sessions_.emplace(end.session, &end);
}

// Several frames may come in one turn, before any action of the first has been carried out.
void Process::read(End& end) {
  if (end.session == 0 || end.arrived == 0) return;
  turn([&] {
    end.heard = clock();
    engine_.heard(end.session);
    for (; end.arrived > 0; --end.arrived, end.inbox.pop_front()) {
      if (end.inbox.front().empty()) {
        engine_.closed(end.session, Error(Code::kPeerLost, "the peer closed the connection"));
      } else if (engine_.is_open(end.session)) {
        wire::Message message = wire::decode(end.inbox.front());
        if (const auto* cancel = std::get_if<wire::Cancel>(&message)) {
          on_cancel({cancel->key.empty() ? std::nullopt : std::optional(cancel->key),
                     cancel->group.empty() ? std::nullopt : std::optional(cancel->group)});
        }
        std::holds_alternative<wire::Introduce>(message)
            ? engine_.introduced(end.session, end.far->process->host().address(), {})
            : engine_.received(end.session, std::move(message));
      }
    }
  });
}

void Process::send(protocol::SessionId session, wire::Message message) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return;
  End& end = *found->second;
  check_message(end, message);
  if (!std::holds_alternative<wire::Heartbeat>(message)) {
    schedule_.trace(host_.address(), " sends type ", message.index() + 1, " to ",
                    end.far->process->host().address(), " in session ", session);
  }
  const bool pushes =
      std::holds_alternative<wire::Announce>(message) || std::holds_alternative<wire::Write>(message);
  if (pushes && !std::exchange(end.has_introduced, true)) network_.send(end, wire::encode(wire::Introduce{}));
  network_.send(end, wire::encode(std::move(message)));
}

void Process::perform(protocol::Dial& action) { network_.dial(*this, action.address); }

void Process::perform(protocol::Send& action) { send(action.session, std::move(action.message)); }

void Process::perform(protocol::HangUp& action) {
  End& end = *sessions_.at(action.session);
  schedule_.trace(host_.address(), " hangs up session ", action.session);
  require(!host_.was_calm_with(end.far->process->host(), end.dialled_at),
          "promise 4: a live peer keeps its session");
  const auto loan = lent_.lower_bound({action.session, 0});
  require(loan == lent_.end() || loan->first.session != action.session,
          "promise 4: a lost peer keeps no lease");
  network_.close(end, false);
  sessions_.erase(action.session);
}

void Process::perform(protocol::Extend& action) {
  End& end = *sessions_.at(action.session);
  end.permit = std::max(end.permit, action.until);
}

}  // namespace towline::sim
