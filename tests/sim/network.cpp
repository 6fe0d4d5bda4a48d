#include "network.h"

#include "net/handshake.h"
#include "process.h"
#include "wire/frame.h"

namespace towline::sim {
namespace {

// Each pair of tokens is tried once, as the proofs would take a tenth of a run.
Outcome shake_hands(const std::string& ours, const std::string& theirs) {
  static std::map<std::pair<std::string, std::string>, Outcome> known;
  const auto [pair, is_new] = known.try_emplace({ours, theirs});
  if (is_new) {
    const net::Transcript transcript{wire::encode(wire::Hello{}), wire::encode(wire::Challenge{})};
    pair->second = attempt([&] { transcript.check_dialer({transcript.dialer_mac(ours)}, theirs); });
  }
  require(pair->second || ours == theirs, "promise 6: a stranger gets no session");
  return pair->second;
}

}  // namespace

Host& Network::add_host(const Options& options) {
  hosts_.push_back({hosts_.size(), options});
  for (Host& host : hosts_) {
    host.link_troubled_until.resize(hosts_.size(), Time::min());
    host.cut_off_until.resize(hosts_.size());
  }
  return hosts_.back();
}

void Network::dial(Process& dialer, const std::string& address) {
  Host& host = host_at(address);
  const Time start = schedule_.now();
  const Time patience = start + to_duration(dialer.host().options.peer_timeout, "");
  schedule_.at(std::min(arrival(dialer.host(), host), patience), [=, this, &dialer, &host] {
    if (host.process == nullptr) {
      dialer.links().dial_failed(schedule_.up_to(latency_), address,
                                 Error(Code::kUnavailable, "nobody listens there"));
    } else if (host.process->is_frozen() || schedule_.now() == patience) {
      dialer.links().dial_failed(patience - schedule_.now(), address,
                                 Error(Code::kTimeout, "the peer does not answer"));
    } else {
      greet(dialer, *host.process, address, start);
    }
  });
}

void Network::greet(Process& dialer, Process& acceptor, const std::string& address, Time dialled_at) {
  if (const Outcome refusal = shake_hands(dialer.host().options.token, acceptor.host().options.token)) {
    return dialer.links().dial_failed(schedule_.up_to(latency_), address, *refusal);
  }
  End& near = ends_.emplace_back(End{&dialer, nullptr, dialled_at, address});
  End& far = *(near.far = &ends_.emplace_back(End{&acceptor, &near, dialled_at}));

  const protocol::Engine::Contact welcome = acceptor.links().accept(far);
  near.last_arrival = schedule_.now() + schedule_.up_to(latency_);
  dialer.later(near.last_arrival - schedule_.now(),
               [=, &dialer, &near] { dialer.links().open(near, welcome); });
}

void Network::send(End& from, std::string frame) {
  End& to = *from.far;
  if (to.is_deaf || to.is_closed) return;
  to.inbox.push_back(std::move(frame));
  to.last_arrival = std::max(to.last_arrival, arrival(from.process->host(), to.process->host()));
  schedule_.at(to.last_arrival, [&to] {
    if (to.arrived == to.inbox.size()) return;
    ++to.arrived;
    to.process->links().read_soon(to);
  });
}

void Network::carry(const End& from, std::function<void()> event) {
  End& to = *from.far;
  to.process->later(arrival(from.process->host(), to.process->host()) - schedule_.now(),
                    [&to, event = std::move(event)] {
                      if (!to.is_deaf && !to.is_closed) event();
                    });
}

void Network::close(End& end, bool silent) {
  end.is_closed = true;
  end.session = 0;
  if (!silent) send(end, "");
}

void Network::partition(Host& one, Host& other, Duration span) {
  Time& until = one.cut_off_until[other.index];
  other.cut_off_until[one.index] = until = std::max(until, schedule_.now() + span);
  disturb(one, other, until + latency_);
}

void Network::sever_any() {
  if (ends_.empty()) return;
  End& one = schedule_.pick(ends_);
  disturb(one.process->host(), one.far->process->host(), schedule_.now() + latency_);
  for (End* end : {&one, one.far}) {
    end->inbox.resize(end->arrived + schedule_.below(end->inbox.size() - end->arrived + 1));
    if (!schedule_.one_in(3)) send(*end->far, "");
    end->is_deaf = true;
  }
}

Time Network::arrival(const Host& from, const Host& to) {
  return std::max(schedule_.now(), from.cut_off_until[to.index]) + schedule_.any_scale(latency_);
}

void Network::disturb(Host& one, Host& other, Time until) {
  Time& known = one.link_troubled_until[other.index];
  other.link_troubled_until[one.index] = known = std::max(known, until);
}

}  // namespace towline::sim
