#include <sched.h>

#include "base/address.h"
#include "base/machine.h"
#include "base/options.h"
#include "base/settings.h"
#include "support.h"

namespace towline {
namespace {

TEST(Size, ReadsTheUsualForms) {
  EXPECT_EQ(parse_size("4096"), 4096U);
  EXPECT_EQ(parse_size(" 1.5 gib "), 1536 * kMiB);
  EXPECT_EQ(parse_size("256Mi"), 256 * kMiB);
  EXPECT_EQ(parse_size("64m"), 64 * kMiB);
  EXPECT_EQ(parse_size("2 MB"), 2'000'000U);
  EXPECT_EQ(parse_size("1_000"), 1000U);
  EXPECT_EQ(parse_size("1e3"), 1000U);
  for (const char* text : {"", "MiB", "-1", "1 parsec", "1.2.3", "nan", "1e30", "1 MiB 2"}) {
    EXPECT_TRUE(fails_with(Code::kInvalidArgument, "is not a size", [&] { parse_size(text); })) << text;
  }
}

TEST(Size, WritesThreeOrFourDigits) {
  EXPECT_EQ(format_size(0), "0 B");
  EXPECT_EQ(format_size(1023), "1023 B");
  EXPECT_EQ(format_size(1792 * kKiB), "1.75 MiB");
  EXPECT_EQ(format_size(19'289'088), "18.4 MiB");
  EXPECT_EQ(format_size(~std::uint64_t{0}), "16 EiB");
}

TEST(Address, OfAPeerHasOneCanonicalForm) {
  EXPECT_EQ(Address::of_peer(" TCP://Prefill-0.svc:7000/ ").text(), "prefill-0.svc:7000");
  EXPECT_EQ(Address::of_peer("[::1]:80").text(), "[::1]:80");
  EXPECT_EQ(Address::of_peer("::1:8080").text(), "[::1]:8080");
  EXPECT_EQ(Address::of_peer("[fe80::1%eth0]:80").text(), "[fe80::1%eth0]:80");
  for (const char* text : {"", "host", "host:", ":80", "host:0", "host:65536", "host:http", "[::1]", "::1",
                           "a b:80", "http://host:80", "300.1.1.1:80", "10.0.1:80", "[::1:80"}) {
    EXPECT_TRUE(fails_with(Code::kInvalidArgument, "is not an address", [&] { Address::of_peer(text); }))
        << text;
  }
}

TEST(Address, TheLastCanonicalFormServesOnlyItsOwnText) {
  for (int call = 0; call < 2; ++call) EXPECT_EQ(Address::canonical("TCP://A:1"), "a:1");
  for (const char* text : {"", "", "b", "b"}) {
    EXPECT_TRUE(fails_with(Code::kInvalidArgument, "is not an address", [&] { Address::canonical(text); }));
  }
  EXPECT_EQ(Address::canonical("TCP://A:1"), "a:1");
  EXPECT_EQ(Address::canonical("TCP://A:12"), "a:12");
}

TEST(Address, OfTheNodeMayLeavePartsOut) {
  EXPECT_EQ(Address::of_self("localhost").text(), "localhost:0");
  EXPECT_EQ(Address::of_self("7000").text(), "127.0.0.1:7000");
  EXPECT_EQ(Address::of_self(":7000").text(), "0.0.0.0:7000");
  EXPECT_EQ(Address::of_self("AUTO").text(), "0.0.0.0:0");
  EXPECT_EQ(Address::of_self("::1").text(), "[::1]:0");
  EXPECT_EQ(Address::of_self("[::]").text(), "[::]:0");
}

TEST(Options, AreSetFromText) {
  Options options;
  options.set("Transport", " TCP ");
  options.set("peer_timeout", "250 ms");
  options.set("max_lease", "2s");
  options.set("receive_share", "25%");
  options.set("isolate", "Yes");
  options.set("token", "secret\n");
  options.set("attach_limit", "1.5 MiB");
  EXPECT_EQ(options.attach_limit, 1536 * kKiB);
  EXPECT_EQ(options.transport, Transport::kTcp);
  EXPECT_EQ(options.peer_timeout, Seconds(0.25));
  EXPECT_EQ(options.max_lease, Seconds(2));
  EXPECT_EQ(options.receive_share, 0.25);
  EXPECT_TRUE(options.isolate);
  EXPECT_EQ(options.token, "secret");
  EXPECT_TRUE(
      fails_with(Code::kInvalidArgument, "the settings are listen,", [&] { options.set("pol", "1"); }));
}

TEST(Options, NameAGpuAsItsToolsDo) {
  for (const char* entry : {"00000000:3B:00.0=MLX5_0", "3b:00.0 = mlx5_0", "0000:3b:00.0=mlx5_0"}) {
    EXPECT_EQ(parse_gpu_nic(entry).gpu, "0000:3b:00.0");
    EXPECT_EQ(parse_gpu_nic(entry).nic, "mlx5_0");
  }
  EXPECT_EQ(parse_gpu_nic(" CUDA:1=mlx5_0").gpu, "1");
  for (const char* entry : {"mlx5_0", "0=", "first=mlx5_0", "0=a;1=b"})
    EXPECT_TRUE(fails_with(Code::kInvalidArgument, "one GPU and one NIC", [&] { parse_gpu_nic(entry); }));
}

TEST(Settings, EachReadsAsItIsShown) {
  const Options unusual{.pool = 1537 * kMiB,
                        .transport = Transport::kRdma,
                        .peer_timeout = Seconds(0.25),
                        .ranks = {"a:1", "b:2"},
                        .gid_index = 3};
  for (const Options& options : {Options{}, unusual}) {
    Options copy{.pool = 1};
    for (const SettingText& setting : describe(options)) copy.set(setting.name, setting.value);
    EXPECT_EQ(
        std::tie(copy.pool, copy.transport, copy.peer_timeout, copy.ranks, copy.gid_index),
        std::tie(options.pool, options.transport, options.peer_timeout, options.ranks, options.gid_index));
  }
  for (const SettingText& setting : describe({.token = "secret"})) EXPECT_NE(setting.value, "secret");
}

TEST(Machine, AHopLeavesTheAffinityMaskAsItWas) {
  cpu_set_t before;
  cpu_set_t after;
  ASSERT_EQ(::sched_getaffinity(0, sizeof before, &before), 0);
  for (const unsigned core : {0U, 1U, 1000U, 4'000'000'000U}) {
    hop_to(core);
    ASSERT_EQ(::sched_getaffinity(0, sizeof after, &after), 0);
    EXPECT_TRUE(CPU_EQUAL(&before, &after)) << core;
  }
}

TEST(Text, FromOutsideCannotControlATerminal) { EXPECT_EQ(quote("a\n\x1b[2J"), "\"a\\x0a\\x1b[2J\""); }

TEST(Text, StaysValidAndOnOneLine) {
  EXPECT_EQ(printable("é画😀"), "é画😀");
  EXPECT_EQ(printable("\xc2\x9b|\xe2\x80\xa8"), R"(\xc2\x9b|\xe2\x80\xa8)");
  EXPECT_EQ(printable("\xff|\xc0\xaf|\xed\xa0\x80|\xe7\x94"), R"(\xff|\xc0\xaf|\xed\xa0\x80|\xe7\x94)");
  EXPECT_EQ(printable("画画", 4), "画...");
  EXPECT_EQ(printable("画画", 6), "画画");
}

}  // namespace
}  // namespace towline
