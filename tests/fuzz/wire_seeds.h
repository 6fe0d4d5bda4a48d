// Well-formed frames and conversations, from which damage gets deep.
#pragma once

#include <utility>

#include "net/handshake.h"
#include "played_node.h"

namespace towline::fuzz::seeds {

using Seeds = std::vector<std::string>;

inline std::string body_of(wire::Message message) {
  return wire::encode(std::move(message)).substr(wire::kLengthBytes);
}

inline Error error(Code code) { return {{"why", Reason::kLimit, "", "hint"}, code}; }

template <std::size_t... kTypes>
Seeds one_of_each(std::index_sequence<kTypes...> /*types*/) {
  return {body_of(wire::Message(std::in_place_index<kTypes>))...};
}

inline Seeds frames() {
  Seeds all = one_of_each(std::make_index_sequence<std::variant_size_v<wire::Message>>());
  const auto pages = std::make_shared<Positions>(std::vector<std::uint32_t>{5, 1, 2});
  const auto manifest = std::make_shared<Manifest>(
      Manifest{{{"k", {4, 16}, {2, 3}}, {"v", {}, {}}, {"none", {2, 32}, {0, 9}}}, "plain"});
  const std::vector<Segment> segments{{512, 2, {{3, -4}, {3, 64, pages}}}, {9, 7, {{3, 8, pages}, {4, 100}}}};
  const wire::RemoteKeys keys{{{0, 600}, 7, 1, "abcdefghi"}, {{590, 900}, 8, 1, "jklmnopqr"}};
  for (const wire::Message& message : std::vector<wire::Message>{
           wire::Grant{1, manifest, wire::Route::kRdma, {"bytes"}, Layout(segments), 5, 6, keys, 7, 8},
           wire::Announce{1, 2, "key", "group", "content", manifest, 3, true},
           wire::Get{.select = {Index::of({3, -1}), Index::slice(1)}},
           wire::Get{.select = {Index::at(-2), Index::ellipsis(), Index::of({0, 1})}},
           wire::Get{.select = {Index::slice(-1, 0, -2), Index::slice(0, 9, 3)}},
           wire::Read{1, {true, true}, {{{8, 2}, {10, 1}, {4, 0}, {4, 1}}}},
           wire::Read{1, {}, {{}, 3, {0, 2}}, {{"name", "text"}}},
           wire::Prepare{3, {{8, 2}, {10, 1}}},
           wire::RegionLease{{8, 4}, 2},
           wire::BytesRead{4},
           wire::Deny{1, error(Code::kNotFound)},
           wire::Progress{1, 2, wire::Step::kFailed, error(Code::kPoolFull)},
           wire::Read{1, {}, {.pages = Layout(segments)}},
           wire::Write{1, 2, {{{8, 2}}}, {{"name", "text"}}, {"ab"}},
           wire::Roster{{"a:1", "b:2"}},
           wire::Ports{{{"nic", true, {1, 2}}}, keys[0], 3},
           wire::Staged{1, wire::Answer::kHeld, keys[0], true, "why"},
           wire::Fetch{1, 2, 3, true, 1},
           wire::Share{1, 2, {{8, 4}}},
           wire::Shared{{{8, 4}}, "why"},
           wire::Grant{
               .segments = Layout(segments), .keys = keys, .stretches = {{{18, Reach::kStaged}, {102}}}},
           wire::Get{.only = {{"k", {Index::at(1)}}, {"v"}}},
           wire::Chunks{1, {{manifest, true, {"thirteen byte"}, 2}, {}}, true, 3},
           wire::UseQueue{true}}) {
    all.push_back(body_of(message));
  }
  return all;
}

inline Seeds handshakes() {
  const std::string nonce(net::kNonceBytes, 'n');
  const std::string hello = wire::encode(wire::Hello{.nonce = nonce, .address = "a:1"});
  const std::string challenge = wire::encode(wire::Challenge{wire::kNewestVersion, 7, nonce});
  // Both proofs are of another token.
  const net::Transcript transcript{hello, challenge};
  return {hello + wire::encode(wire::Proof{transcript.dialer_mac("guess")}),
          challenge + wire::encode(wire::Proof{transcript.acceptor_mac("guess")}),
          wire::encode(wire::Goodbye{Code::kRefused, "why", Reason::kVersion, "hint"})};
}

inline Seeds tensors() {
  using namespace std::string_literals;
  return {"\x02\x00\x04\x08"s,
          "\x4a\x10\x03\xf0\x04\x02\x01\x40\x09"s,
          "\x12\x00\x08\x04\x00\x03\x05\x01\x02"s,
          "\x09\x00\x10\x02\x19\x00\x10\x02\x00\x02\x03\x01"s,
          "\x09\x00\x02\x80\x00\x00\x00\x00\x00\x00\x00\x40"s,  // One page, at the least stride.
          "\x19\x00\x02\x80\x00\x00\x00\x00\x00\x00\x00\x80\x00\x01\x00"s};
}

inline Seeds scripts() {
  const auto move = [](Move which, char choice = 0) { return std::string{static_cast<char>(which), choice}; };
  const auto from = [&](char place, wire::Message message) {
    const std::string body = body_of(std::move(message));
    return move(Move::kFrame, place) + static_cast<char>(body.size()) + body;
  };
  const auto item = manifest_of(PlayedNode::kItemBytes);
  const auto pushed = [&](char place, const std::string& key, const std::string& content, bool committed) {
    return from(place, wire::Announce{1, 9, key, "g", content, item, 5000, committed});
  };
  const auto granted = [&](char place, wire::RequestId request) {
    return from(place, wire::Grant{request, item}) + move(Move::kEndCopy);
  };
  constexpr char kPeer = PlayedNode::kDialled;
  const std::string dial = move(Move::kAnswerDial);
  const wire::Pieces pieces{{{64, 8}, {100, 28}}};
  const wire::Pieces chosen{.list = 3, .indices = {1, 0}};
  const std::vector<Note> notes{{"n", "t"}};
  const std::uint64_t ever = protocol::to_wire(kNever);
  const auto large = manifest_of(3000);
  const auto pair = std::make_shared<Manifest>(Manifest{{{"x", {}, {1}}, {"y", {}, {2}}}, ""});
  const Seeds talks{
      move(Move::kPut) + from(0, wire::Get{1, "a"}) + from(1, wire::Get{1, "a"}) +
          from(0, wire::Release{1, true}),
      move(Move::kPut, 32) + from(0, wire::Get{1, "a"}) + move(Move::kGrow, 40) + move(Move::kGrow, 100) +
          from(0, wire::Release{1, true}),
      move(Move::kPut, 32) + from(0, wire::Get{.request = 1, .key = "a", .only = {{""}}}) +
          move(Move::kGrow, 100),
      move(Move::kPut, 16) + from(0, wire::Get{1, "a", true, {.verify = true}, {Index::slice(1)}}),
      move(Move::kGet) + dial + granted(kPeer, 1),
      move(Move::kGet, 16) + dial +
          from(kPeer, wire::Grant{.request = 1, .manifest = item, .unwritten = 90}) + move(Move::kEndCopy) +
          from(kPeer, wire::Ready{1, 0}) + move(Move::kEndCopy),
      move(Move::kGet) + dial + from(kPeer, wire::Grant{1, manifest_of(2), wire::Route::kInline, {"ab"}}),
      move(Move::kGet) + dial + from(kPeer, wire::Deny{1, error(Code::kNotFound)}) +
          from(kPeer, wire::Goodbye{}),
      pushed(0, "a", "", true) + granted(0, 1) + from(0, wire::Settle{1}) + move(Move::kTake),
      move(Move::kTake, 16) + pushed(0, "a", "", false) + from(0, wire::Commit{1}) + granted(0, 1),
      pushed(0, "a", "c", true) + pushed(1, "b", "c", true) + granted(0, 1) + from(0, wire::Settle{1}) +
          move(Move::kLookUp) + from(1, wire::Get{5, "c"}) + from(1, wire::Cancel{6, "", "g"}),
      from(0, wire::Announce{1, 9, "a", "", "c", large, 5000, true}) + granted(0, 1) +
          from(1, wire::Announce{1, 9, "b", "", "", large, 5000}) + from(0, wire::Settle{1}) +
          move(Move::kTake),
      move(Move::kWatch) + from(1, wire::Subscribe{4}) + pushed(0, "a", "", true) + granted(0, 2) +
          move(Move::kWait, 41),
      move(Move::kPush) + dial + from(kPeer, wire::Get{.request = 1, .push = 1}) +
          from(kPeer, wire::Release{1, true}) + from(kPeer, wire::Progress{1, 1, wire::Step::kCopied}),
      move(Move::kPush, 2) + dial + move(Move::kAnswerDial, 1) +
          from(kPeer, wire::Progress{1, 1, wire::Step::kWaiting, error(Code::kPoolFull)}) +
          from(kPeer, wire::Progress{3, 1, wire::Step::kReserved}) +
          from(kPeer + 1, wire::Progress{4, 1, wire::Step::kReserved}),
      move(Move::kWatch, 1) + move(Move::kAnswerDial, 4) + from(kPeer, wire::Roster{{"a:1", "b:1"}}) +
          from(kPeer, wire::Ack{1}) + from(kPeer, wire::Notice{1}) + move(Move::kHangUp, kPeer),
      move(Move::kCancelAt) + dial + from(kPeer, wire::Ack{1, 2}) + from(kPeer, wire::Ack{2, 2}),
      from(0, wire::Announce{1, 9, "a", "", "", pair, 5000, true}),
      from(0, wire::Get{.request = 1, .key = "a", .want = wire::Want::kManifest}) + move(Move::kPut) +
          from(0, wire::Get{.request = 2, .key = "a", .want = wire::Want::kStream}) +
          from(0, wire::Next{2, 1, true}) +
          from(0, wire::Get{.request = 3, .push = 2, .want = wire::Want::kChunk}),
      pushed(0, "a", "", false) + from(0, wire::Commit{1, {"a:1", 1, 2}, 1}) + dial +
          from(kPeer, wire::Relaying{2, true}) + granted(kPeer, 2) + move(Move::kWait, 11) +
          from(0, wire::Commit{1}) + move(Move::kTake),
      move(Move::kRead, 16) + dial + granted(kPeer, 1),
      move(Move::kWrite) + dial + from(kPeer, wire::Heartbeat{99}) +
          from(kPeer, wire::Written{1, error(Code::kTimeout)}) + move(Move::kWait, 11) +
          move(Move::kCancel, 1) + from(kPeer, wire::Written{1}),
      from(0, wire::Read{1, {}, pieces}) + from(0, wire::Release{1, true}) +
          from(0, wire::Write{2, ever, pieces}) + granted(0, 1) + from(0, wire::Permit{9}),
      from(0, wire::Prepare{3, pieces.ranges}) + from(0, wire::Read{1, {}, chosen, notes}) +
          from(0, wire::Release{1, true}) + from(0, wire::Write{2, ever, chosen, notes}) + granted(0, 1) +
          from(0, wire::RegionLease{{8, 4}, 2}) + from(0, wire::BytesRead{4}) + from(0, wire::Prepare{3}) +
          from(0, wire::Read{3, {}, chosen}),
      from(0, wire::Read{1, {}, {.pages = Layout({{64, 4, {{3, 8}}}})}}) + from(0, wire::Release{1, true}),
      from(0, wire::Write{1, ever, {{{64, 2}}}, {}, {"ab"}}) + from(0, wire::Revoke{1}) +
          from(0, wire::Write{2, 7, {}, notes}),
  };
  Seeds all;
  for (const std::string& talk : talks) all.insert(all.end(), {'\0' + talk, '\3' + talk});
  return all;
}

}  // namespace towline::fuzz::seeds
