#include <fstream>
#include <iomanip>
#include <numeric>

#include "base/overloaded.h"
#include "net/handshake.h"
#include "support.h"
#include "wire/frame.h"

namespace towline {
namespace {

std::vector<wire::Message> samples() {
  const auto pages = std::make_shared<Positions>(std::vector<std::uint32_t>{5, 1});
  const auto manifest =
      std::make_shared<Manifest>(Manifest{{{"k", {4, 16}, {2, 3}}, {"v", {}, {}}}, "plain"});
  const Error why({"why", Reason::kTtlPassed, "", "hint"}, Code::kExpired);
  const wire::RemoteRegion region{{8, 2}, 7, 1, "keys"};
  const wire::QueueEnd end{{1, 2}, 3, 4, 5, 1024, 16, 6, 7};
  return {
      wire::Hello{wire::kMagic, 1, 2, "n", true, false, 7, 8, "a:1", true, true, 9, 10, wire::Purpose::kRdma},
      wire::Challenge{1, 2, "n", true},
      wire::Proof{"mac"},
      wire::Welcome{1, 2, true, 3, {"a:1"}, false, 4, "why", true, 5, 6},
      wire::Goodbye{Code::kExpired, "why", Reason::kTtlPassed, "hint"},
      wire::Heartbeat{1},
      wire::Get{1,
                "key",
                false,
                {true, false, true},
                {Index::of({3, -1}), Index::slice(1)},
                2,
                {{"a", {Index::at(1)}}},
                wire::Want::kChunk,
                3},
      wire::Grant{1,
                  manifest,
                  wire::Route::kMapped,
                  {"bytes"},
                  Layout({{8, 2, {{3, -4}, {2, 8, pages}}}, {9, 1, {{2, 8, pages}}}}),
                  5,
                  6,
                  {region},
                  7,
                  8,
                  true,
                  false,
                  {{{4, Reach::kStaged}, {14, Reach::kOnHost}}},
                  true},
      wire::Deny{1, why},
      wire::Release{1, true, false},
      wire::Fetch{1, 2, 3, true, 4, 5, 6, true},
      wire::Roster{{"a:1", "b:2"}},
      wire::Introduce{1, 2, Fallback::kTcpOnOneHost, "why"},
      wire::WantConnections{2, 3, wire::Purpose::kGpu},
      wire::Announce{1, 2, "key", "group", "content", manifest, 3, true},
      wire::Commit{1, {"a:1", 2, 3, true}, 4},
      wire::Progress{1, 2, wire::Step::kFailed, why, 3, true},
      wire::Settle{1, wire::Verdict::kRetrying, "why"},
      wire::Cancel{1, "key", "group"},
      wire::Subscribe{1},
      wire::Ack{1, 2},
      wire::Notice{1, Event::Kind::kEvicted, "key", "group", "content", why},
      wire::Read{1, {true, false, true}, {{{8, 2}, {4, 1}}}, {{"name", "text"}}},
      wire::Write{1, 2, {{}, 3, {4, 5}, Layout({{64, 4, {{3, 8}}}})}, {{"name", "text"}}, {"ab"}},
      wire::Permit{1},
      wire::Revoke{1},
      wire::Written{1, std::nullopt, true, 8},
      wire::Retire{1},
      wire::UseRdma{true},
      wire::Survey{},
      wire::Ports{{{"nic", true, {1, 2}}}, region, 3},
      wire::Join{3, 1, 2, end},
      wire::Joined{3, end, true, "why"},
      wire::Stage{1, 4, {2, 3}, true},
      wire::Staged{1, wire::Answer::kHeld, region, true, "why"},
      wire::UseQueue{true},
      wire::Report{"{}"},
      wire::Ready{1, 2},
      wire::Prepare{1, {{8, 2}, {4, 1}}},
      wire::RegionLease{{8, 4}, 2},
      wire::BytesRead{4},
      wire::Share{1, 2, {{8, 4}}},
      wire::Shared{{{8, 4}}, "why"},
      wire::Retired{1},
      wire::Relaying{1, true},
      wire::Chunks{1, {{manifest, true, {"bytes"}, 2}, {}}, true, 3},
      wire::Next{1, 2, true},
      wire::Absence{1, why}};
}

TEST(Wire, EveryMessageSurvivesItsEncoding) {
  ASSERT_EQ(samples().size(), std::variant_size_v<wire::Message>);
  for (const wire::Message& message : samples()) {
    const std::string frame = wire::encode(message);
    EXPECT_EQ(wire::frame_size(frame, wire::kMaxFrame), frame.size());
    EXPECT_EQ(wire::encode(wire::decode(frame)), frame);
    EXPECT_EQ(wire::encode(wire::decode(frame + "a field of a later release")), frame);
  }
}

std::string in_hex(std::string_view bytes) {
  std::ostringstream digits;
  for (const char byte : bytes)
    digits << std::hex << std::setfill('0') << std::setw(2) << int{static_cast<unsigned char>(byte)};
  return digits.str();
}

// The fixture has one frame on each line. WRITE_WIRE_FIXTURE=1 writes it anew, which is right only for a new
// message or a new version.
TEST(Wire, TheFramesOfVersion2MeanWhatTheyDid) {
  constexpr const char* kFixture = TOWLINE_FIXTURES "/wire-v2.hex";
  if (::secure_getenv("WRITE_WIRE_FIXTURE") != nullptr) {
    std::ofstream written(kFixture);
    for (const wire::Message& message : samples()) written << in_hex(wire::encode(message)) << '\n';
  }
  std::ifstream fixture(kFixture);
  std::size_t count = 0;
  for (std::string digits; fixture >> digits; ++count) {
    std::string frame;
    for (std::size_t at = 0; at < digits.size(); at += 2)
      frame += static_cast<char>(std::stoi(digits.substr(at, 2), nullptr, 16));
    // A field may have been added at the end since.
    const std::string body = frame.substr(wire::kLengthBytes);
    for (const wire::Message& message : {samples().at(count), wire::decode(frame)})
      EXPECT_EQ(in_hex(wire::encode(message).substr(wire::kLengthBytes, body.size())), in_hex(body));
  }
  EXPECT_EQ(count, std::variant_size_v<wire::Message>);
}

// So that a node of any version can tell another why they do not match.
TEST(Wire, HelloAndGoodbyeKeepTheFormOfVersion1) {
  using namespace std::string_literals;
  const std::string hello = "\x24\0\0\0\1TOWL\1\0\2\0\1\0\0\0n\1\0\7\0\0\0\0\0\0\0\x08\0\0\0\3\0\0\0a:1\1"s;
  const std::string goodbye = "\x09\0\0\0\5\3\3\0\0\0why"s;
  EXPECT_EQ(std::get<wire::Hello>(wire::decode(hello)).address, "a:1");
  EXPECT_EQ(std::get<wire::Goodbye>(wire::decode(goodbye)).message, "why");
  for (const auto& [index, frame] : {std::pair(0, hello), std::pair(4, goodbye)}) {
    EXPECT_TRUE(wire::encode(samples().at(index))
                    .substr(wire::kLengthBytes)
                    .starts_with(frame.substr(wire::kLengthBytes)));
  }
}

TEST(Wire, ACodeOfALaterReleaseKeepsItsReason) {
  const auto goodbye = std::get<wire::Goodbye>(wire::decode(wire::encode(wire::Goodbye{Code{200}, "why"})));
  EXPECT_EQ(goodbye.code, Code::kUnavailable);
  EXPECT_EQ(goodbye.message, "why");
}

TEST(Wire, AFrameThatEndsEarlyIsRefused) {
  for (const wire::Message& message : samples()) {
    const std::string frame = wire::encode(message);
    std::size_t whole_without_extras = 0;
    for (std::size_t size = 0; size < frame.size(); ++size) {
      const Outcome problem = attempt([&] { wire::decode(frame.substr(0, size)); });
      whole_without_extras += problem ? 0 : 1;
      EXPECT_TRUE(!problem || is_error(problem, Code::kRefused, "ends early"));
    }
    const Overloaded extras{
        [](const wire::Hello&) { return 4U; },     [](const wire::Goodbye&) { return 2U; },
        [](const wire::Grant&) { return 3U; },     [](const wire::Fetch&) { return 1U; },
        [](const wire::Get&) { return 4U; },       [](const wire::Welcome&) { return 2U; },
        [](const wire::Introduce&) { return 2U; }, [](const wire::Commit&) { return 2U; },
        [](const wire::Progress&) { return 2U; },  [](const auto&) { return 0U; }};
    EXPECT_EQ(whole_without_extras, std::visit(extras, message));
  }
}

TEST(Wire, DamageIsDecodedOrRefused) {
  Dice dice(3);
  for (const wire::Message& message : samples()) {
    for (int round = 0; round < 1000; ++round) {
      std::string frame = wire::encode(message);
      for (int hit = 0; hit < 3; ++hit) frame[dice.below(frame.size())] = static_cast<char>(dice.below(256));
      if (const Outcome problem = attempt([&] { wire::decode(frame); })) {
        ASSERT_TRUE(is_error(problem, Code::kRefused));
        ASSERT_EQ(problem->reason(), Reason::kMalformed);
      }
    }
  }
}

TEST(Wire, APageListCostsTwelveBytesAPageHoweverManyLayersShareIt) {
  std::vector<char> storage(4096 * kKiB);
  const auto wire_bytes = [&](std::size_t layers, std::size_t count) {
    std::vector<std::int64_t> pages(count);
    std::iota(pages.rbegin(), pages.rend(), 0);
    const Tensor layer{.data = storage.data(), .shape = {4096, 1024}};
    const wire::Get get{.select = {Index::of(pages), Index::slice(0, 512)}};
    const Layout layout = Layout::of_views(views_of(std::vector(layers, layer), get.select));
    return wire::encode(get).size() + wire::encode(wire::Grant{.segments = layout}).size();
  };
  EXPECT_EQ(wire_bytes(1, 3000) - wire_bytes(1, 2000), 12'000U);
  EXPECT_EQ(wire_bytes(160, 3000) - wire_bytes(160, 2000), 12'000U);
}

TEST(Wire, AnAddressOutsideTheKeysIsMalformed) {
  const wire::RemoteKeys keys{{.addresses = {100, 10}}};
  EXPECT_EQ(&wire::region_at(keys, 109), keys.data());
  for (const std::uint64_t address : {99, 110})
    EXPECT_EQ(attempt([&] { wire::region_at(keys, address); }).value().reason(), Reason::kMalformed);
}

TEST(Wire, APeerCannotReportAnUnfencedBuffer) {
  EXPECT_TRUE(fails_with(Code::kRefused, "unknown",
                         [] { wire::decode(wire::encode(wire::Deny{1, Error(Code::kUnfenced, "")})); }));
}

TEST(Handshake, ChoosesTheNewestVersionThatBothSpeak) {
  EXPECT_EQ(net::choose_version({.oldest_version = 1, .newest_version = 900}, false), wire::kNewestVersion);
  EXPECT_TRUE(fails_with(Code::kRefused, "upgrade the older one",
                         [] { net::choose_version({.oldest_version = 800, .newest_version = 900}, false); }));
}

TEST(Handshake, AProofServesOneRoleOfOneExchange) {
  const net::Transcript first{"hello", "challenge 1"};
  const net::Transcript second{"hello", "challenge 2"};
  const wire::Proof proof{first.dialer_mac("t")};
  EXPECT_FALSE(attempt([&] { first.check_dialer(proof, "t"); }));
  EXPECT_TRUE(fails_with(Code::kRefused, "token", [&] { second.check_dialer(proof, "t"); }));
  EXPECT_TRUE(fails_with(Code::kRefused, "token", [&] { first.check_acceptor(proof, "t"); }));
  for (const std::string& other :
       {proof.mac, first.acceptor_mac("t"), second.tls_key("t"), first.tls_key("u")})
    EXPECT_NE(first.tls_key("t"), other);
}

TEST(Handshake, ARelayCannotPoseAsALocalPeer) {
  EXPECT_TRUE(fails_with(Code::kRefused, "", [] { net::choose_version({.local = true}, false); }));
}

}  // namespace
}  // namespace towline
