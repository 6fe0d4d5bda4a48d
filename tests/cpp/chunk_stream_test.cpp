#include "node_fixture.h"
#include "recording_executor.h"

namespace towline {
namespace {

Item chunk_of(std::vector<char>& bytes, const std::string& metadata) {
  return {{{.data = bytes.data(), .shape = {std::ssize(bytes)}}}, metadata};
}

TEST_P(Nodes, EachOfSeveralReadersGetsEveryChunkOfAStream) {
  constexpr int kChunks = 200;
  constexpr int kReaders = 2;
  const auto size_of = [](int number) {
    return static_cast<std::size_t>(number % 10 == 9 ? 300'000 : number);
  };
  const StreamWriter writer = source.open_stream("key", {.readers = kReaders, .window = 100'000});
  in_parallel(kReaders + 1, [&](int role) {
    if (role == kReaders) {
      for (int number = 0; number < kChunks; ++number) {
        std::vector<char> bytes(size_of(number), static_cast<char>(number));
        if (const auto lent = writer.write(chunk_of(bytes, std::to_string(number)), {.copy = number % 3 > 0}))
          lent->result();
      }
      return writer.close();
    }
    const StreamReader chunks = reader.read_stream(source.address(), "key");
    int number = 0;
    for (; const std::optional<Item> chunk = chunks.read(); ++number) {
      EXPECT_EQ(chunk->metadata, std::to_string(number));
      EXPECT_EQ(std::ranges::count(bytes_in(chunk->tensors.at(0)), static_cast<char>(number)),
                size_of(number));
    }
    EXPECT_EQ(number, kChunks);
  });
  EXPECT_FALSE(end_of(writer.op()));
  EXPECT_EQ(writer.op().readers(), std::vector{reader.address()});
}

TEST(Streams, ABatchThatWouldUnfoldToTooMuchMemoryIsRefused) {
  const Options options{.pool = 0};
  const auto node = std::make_shared<RecordingExecutor>(options, std::make_shared<Pool>(options));
  const Op follow = node->start(calls::follow("a:1", "key", ""));
  node->turn([](protocol::Engine& engine) { engine.opened("a:1", {.session = 1}, std::chrono::seconds(5)); });
  wire::Chunks batch{id_of(follow), std::vector<wire::Chunk>(2000, {nullptr, true}), false, 1};
  batch.chunks.front().manifest = manifest_of(0);
  node->receive(1, batch);
  Outcome last;
  for (std::size_t read = 0; read < batch.chunks.size() && !last; ++read)
    last = outcome_of(node->start(calls::next(id_of(follow), "a:1", "key", {})));
  EXPECT_TRUE(is_error(last, Code::kRefused, "too large"));
  node->turn([](protocol::Engine& engine) { engine.abort(); });
}

TEST_P(Nodes, AnAbortFreesTheChunksAndReachesTheReader) {
  std::vector<char> bytes(kMiB);
  const StreamWriter writer = source.open_stream("key");
  const Op write = writer.write_async(chunk_of(bytes, ""), {.copy = false});
  writer.abort("enough");
  EXPECT_TRUE(write.done());
  const Outcome read = end_of(reader.read_stream(source.address(), "key").read_async());
  EXPECT_EQ(read.value().code(), Code::kCancelled);
}

TEST_P(Nodes, APutThatDoesNotWaitIsDescribedAndReadInParts) {
  std::vector<char> bytes(kMiB, 'x');
  Item item = chunk_of(bytes, "plain");
  item.tensors[0].name = "fc";
  const Op put = source.put_async("key", item, {.readers = PutOptions::kAnyReaders});
  put.copied().result();
  std::ranges::fill(bytes, 0);
  const Item outline = reader.describe(source.address(), "key");
  EXPECT_EQ(outline.metadata, "plain");
  EXPECT_EQ(outline.tensors.at(0).nbytes(), kMiB);
  const Item part = reader.get(source.address(), "key", {.only = {{"fc", {Index::slice(0, 7)}}}});
  EXPECT_EQ(std::ranges::count(bytes_in(part.tensors.at(0)), 'x'), 7);
  EXPECT_TRUE(becomes_true([&] { return put.readers() == std::vector{reader.address()}; }));
  EXPECT_TRUE(put.cancel());
}

TEST_P(Nodes, RanksThatPassAPushOnChangeWhatTheyTakeAtOnce) {
  Node other{options()};
  std::vector<char> bytes(4 * kMiB, 'x');
  for (int round = 0; round < 3; ++round) {
    const Op push = source.push_async({reader.address(), other.address()}, "key", chunk_of(bytes, ""));
    in_parallel(2, [&](int rank) {
      const Item taken = (rank == 0 ? reader : other).take("key");
      EXPECT_EQ(std::ranges::count(bytes_in(taken.tensors.at(0)), 'x'), std::ssize(bytes));
      std::ranges::fill(bytes_in(taken.tensors.at(0)), 0);
    });
    EXPECT_FALSE(end_of(push));
  }
}

}  // namespace
}  // namespace towline
