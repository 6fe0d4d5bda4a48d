// The note of a read or a write by address follows its last byte.
#include "engine_fixture.h"
#include "node_fixture.h"

namespace towline {
namespace {

std::vector<Note> await_notes(const Node& node) {
  std::vector<Note> notes;
  becomes_true([&] { return !(notes = node.raw().take_notes()).empty(); });
  return notes;
}

TEST_P(Nodes, WhoeverHasANoteMayUseTheMemoryAtOnce) {
  for (const std::uint64_t size : {std::uint64_t{0}, std::uint64_t{100}, 8 * kMiB}) {
    SCOPED_TRACE(cat(size, " bytes"));
    const std::vector<char> sent = pattern(size + 1);
    std::vector<char> near = sent;
    std::vector<char> far(near.size());
    far.back() = sent.back();
    expose_all(reader, near);
    expose_all(source, far);
    const std::array here{start_of(near)};
    const std::array there{start_of(far)};
    const Pieces pieces{here, there, {&size, 1}};

    const Op write = reader.raw().write(source.address(), pieces, {.note = Note{"writer", "written"}});
    const std::vector<Note> notes = await_notes(source);
    EXPECT_TRUE(far == sent);
    EXPECT_TRUE(notes.size() == 1 && notes[0].name == "writer" && notes[0].text == "written");
    EXPECT_FALSE(end_of(write));

    std::fill_n(near.begin(), size, 0);
    const Op read = reader.raw().read(source.address(), pieces, {.note = Note{"reader", "read"}});
    EXPECT_EQ(await_notes(source).at(0).text, "read");
    std::ranges::fill(far, '?');
    EXPECT_FALSE(end_of(read));
    EXPECT_TRUE(near == sent);
    reader.raw().withdraw(here[0]);
    source.raw().withdraw(there[0]);
  }
}

TEST_P(Nodes, ATransferThatIsRefusedLeavesNoNote) {
  const std::vector<char> near(100);
  const std::vector<char> hidden(100);
  expose_all(reader, near);
  const std::array here{start_of(near)};
  const std::array there{start_of(hidden)};
  const std::array<std::uint64_t, 1> length{100};
  const RawOptions noted{.note = Note{"name", "text"}};
  EXPECT_TRUE(is_error(end_of(reader.raw().write(source.address(), {here, there, length}, noted)),
                       Code::kInvalidArgument));
  EXPECT_TRUE(is_error(end_of(reader.raw().read(source.address(), {here, there, length}, noted)),
                       Code::kInvalidArgument));
  EXPECT_TRUE(fails_with(Code::kInvalidArgument, "a note has at most", [&] {
    reader.raw().write(source.address(), {here, there, length}, {.note = Note{"x", std::string(kMiB, 'x')}});
  }));
  reader.raw().probe(source.address());
  EXPECT_TRUE(source.raw().take_notes().empty());
}

}  // namespace

namespace protocol {
namespace {

class NotesTest : public EngineTest {
 protected:
  NotesTest() {
    node->expose(region, true);
    node->accept(kFirst, 5s, "peer:1");
  }

  Inside land_a_write() {
    node->receive(kFirst, wire::Write{7, to_wire(kNever), {{region}}, notes});
    return grant(kFirst, sent<wire::Get>().at(0).request);
  }

  std::size_t queued() const { return node->state().notes.size(); }

  std::vector<char> memory = pattern(kBulk);
  const Range region{start_of(memory), kBulk};
  const std::vector<Note> notes{{"name", "text"}};
};

TEST_F(NotesTest, ThatOfAWriteWaitsForTheLastThreadAndComesOnceHoweverOftenItIsTried) {
  land_a_write();
  node->fetches.back().transfer->end(permit_lapsed());
  Inside writer = land_a_write();
  node->fetches.back().transfer->end(std::nullopt);
  EXPECT_EQ(queued(), 0U);
  writer.reset();
  EXPECT_EQ(queued(), 1U);
}

TEST_F(NotesTest, AWriteThatIsRevokedOrCutOffLeavesNone) {
  land_a_write();
  node->receive(kFirst, wire::Revoke{7});
  land_a_write();
  node->lose(kFirst, Error(Code::kPeerLost, "gone"));
  EXPECT_TRUE(node->is_idle());
  EXPECT_EQ(queued(), 0U);
}

TEST_F(NotesTest, ThatOfAReadWaitsUntilTheReaderHasAll) {
  for (const std::uint64_t size : {std::uint64_t{8}, kBulk}) {
    const std::size_t before = queued();
    for (const wire::RequestId request : {1, 2})
      node->receive(kFirst, wire::Read{request, {}, {{{region.offset, size}}}, notes});
    EXPECT_FALSE(sent<wire::Grant>().at(1).is_final);
    node->receive(kFirst, wire::Release{1, false});
    EXPECT_EQ(queued(), before);
    node->receive(kFirst, wire::Release{2, true});
    EXPECT_EQ(queued(), before + 1);
  }
}

}  // namespace
}  // namespace protocol
}  // namespace towline
