// The properties of scripts/stress fuzz, on the same damaged inputs in every run.
#include "../fuzz/text_parsers.h"
#include "../fuzz/wire_parsers.h"
#include "support.h"

namespace towline::fuzz {
namespace {

std::string damaged(const std::vector<std::string>& seeds, Dice& dice) {
  std::string input = seeds[dice.below(seeds.size())];
  for (std::uint64_t hits = 1 + dice.below(3); hits > 0; --hits) {
    const std::size_t at = dice.below(input.size() + 1);
    const std::string& other = seeds[dice.below(seeds.size())];
    const std::uint64_t kind = dice.below(8);
    if (kind == 0) {
      input += other.substr(1);
    } else if (kind == 1) {
      input.insert(at, other.substr(dice.below(other.size()), 8));
    } else {
      // Small numbers are the likeliest to be a valid count, code or request.
      input.replace(at, 1, kind == 2 ? 0 : 1, static_cast<char>(dice.below(kind < 6 ? 8 : 256)));
    }
  }
  return input;
}

// The seeds, each with each byte one more and one less, and then damage at random.
std::vector<std::string> inputs_of(const Parser& parser) {
  const std::vector<std::string> seeds = parser.seeds();
  std::vector<std::string> inputs = seeds;
  for (const std::string& seed : seeds) {
    for (std::size_t at = 0; at < seed.size(); ++at) {
      ++inputs.emplace_back(seed)[at];
      if (seed[at] != 0) --inputs.emplace_back(seed)[at];
    }
  }
  Dice dice(1);
  for (int round = 0; round < 1000; ++round) inputs.push_back(damaged(seeds, dice));
  return inputs;
}

void check_under_damage(const Parsers& parsers) {
  for (const Parser& parser : parsers) {
    for (const std::string& input : inputs_of(parser)) {
      try {
        parser.check(input);
      } catch (const Broken& broken) {
        FAIL() << parser.name << ": " << broken.property << ", but not for " << testing::PrintToString(input);
      }
    }
  }
}

TEST(Fuzz, TextIsReadOrRefused) { check_under_damage(text_parsers()); }
TEST(Fuzz, FramesAreServedOrRefused) { check_under_damage(wire_parsers()); }

// A seed that the node ignores or refuses would leave the fuzzer at the surface.
TEST(Fuzz, TheSeedsReachEveryMessageOfASession) {
  PlayedNode::Reached all;
  for (const std::string& seed : seeds::scripts()) {
    PlayedNode::Reached one = play_script(seed);
    all.sent.merge(one.sent);
    all.successes += one.successes;
    all.resumed_copies += one.resumed_copies;
    all.notes += one.notes;
  }
  using namespace wire;
  for (const Message& message : std::vector<Message>{
           Goodbye{},  Heartbeat{}, Get{},      Grant{},  Ready{},        Deny{},      Release{},
           Announce{}, Commit{},    Progress{}, Settle{}, Cancel{},       Subscribe{}, Ack{},
           Notice{},   Prepare{},   Read{},     Write{},  wire::Permit{}, Revoke{},    Written{}}) {
    EXPECT_TRUE(all.sent.contains(message.index())) << "type " << message.index() + 1;
  }
  // Each conversation is played twice.
  EXPECT_EQ(all.successes, 2 * 13U);
  EXPECT_EQ(all.resumed_copies, 2 * 1U);
  EXPECT_EQ(all.notes, 2 * 3U);
}

}  // namespace
}  // namespace towline::fuzz
