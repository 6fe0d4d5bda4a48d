"""Registered types, torch's plain values, and the conversion of whole items."""

import collections
import dataclasses
import enum
import functools
import sys
import types
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from msgspec import msgpack

import towline
from support import MIB, pattern, run_script, same
from towline import _nesting, _types


@pytest.fixture(autouse=True)
def _own_registrations(monkeypatch):
    for table in "_by_type", "_by_label":
        monkeypatch.setattr(_types, table, dict(getattr(_types, table)))


@dataclasses.dataclass
class Step:
    keys: object
    values: object = None
    number: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    keys: object
    number: int = 0


class Pair(NamedTuple):
    keys: object
    number: int = 0


class Entries(collections.UserDict):
    pass


class Cache:
    def __init__(self, keys, number=0):
        self.keys, self.number = keys, number


def register_all():
    for cls in Step, Frozen, Pair, Entries, collections.OrderedDict, types.MappingProxyType:
        assert towline.register_type(cls) is cls
    towline.register_type(
        Cache,
        flatten=lambda cache: {"keys": cache.keys, "number": cache.number},
        rebuild=lambda d: Cache(**d),
    )


def proxy(**entries):
    return types.MappingProxyType(entries)


KINDS = [Step, Frozen, Pair, Entries, collections.OrderedDict, proxy, Cache]
MUTABLE = Step, Entries, collections.OrderedDict


def field(value, name):
    return value[name] if isinstance(value, collections.abc.Mapping) else getattr(value, name)


def described(label, data):
    return b"\xc1tree1" + msgpack.encode([msgpack.Ext(4, label.encode()), data])


@pytest.mark.parametrize("make", KINDS)
class TestEachKind:
    @pytest.fixture(autouse=True)
    def _registered(self, _own_registrations):
        register_all()

    def test_it_keeps_its_type_at_any_depth(self, move, make):
        sent = make(keys=[make(keys=pattern(MIB), number=2), b"raw"], number=1)
        got = move(sent)
        inner, raw = field(got, "keys")
        assert type(got) is type(inner) is type(sent)
        assert (field(got, "number"), field(inner, "number"), raw) == (1, 2, b"raw")
        assert same(field(inner, "keys"), pattern(MIB))

    def test_conversions_give_views_and_leave_the_item(self, move, make):
        got = move([make(keys=np.zeros(3), number=1)])
        (in_torch,), (in_numpy,) = towline.to_torch(got), towline.to_numpy(got)
        assert type(in_torch) is type(in_numpy) is type(got[0])
        field(in_torch, "keys").add_(2)
        assert (field(in_numpy, "keys").tolist(), field(in_numpy, "number")) == ([2, 2, 2], 1)
        assert type(field(got[0], "keys")) is towline.Tensor

    def test_it_is_filled_as_out(self, move, make):
        own = torch.zeros(3)
        out = make(keys=own, number=1)
        assert move(make(keys=torch.ones(3), number=1), out=out) is out
        assert own.tolist() == [1, 1, 1]

        got = move(make(keys=torch.full((3,), 2.0), number=5), out=out)
        assert (type(got), field(got, "number"), own.tolist()) == (type(out), 5, [2, 2, 2])
        assert field(got, "keys") is own
        assert (got is out) == (make in MUTABLE)
        assert field(out, "number") == (5 if got is out else 1)

    def test_out_gains_a_value_that_it_lacks(self, move, make):
        sent = make(keys=[Step(1)], number=5)
        out = {"x": np.zeros(1), "stale": Frozen(7) if make is Step else Step(7), "list": []}
        move({"x": np.ones(1), "new": (sent,), "stale": sent, "list": [sent]}, out=out)
        for got in out["new"][0], out["stale"], out["list"][0]:
            assert (type(got), field(got, "keys"), field(got, "number")) == (type(sent), [Step(1)], 5)

    def test_pages_within_it_are_filled(self, move, make):
        own = np.zeros(4)
        out = make(keys=towline.pages(own, [3, 1]))
        assert move(make(keys=np.array([5.0, 6.0])), out=out) is out
        assert own.tolist() == [0, 6, 0, 5]

    def test_only_reaches_its_fields_by_name(self, move, make):
        sent = {name: make(keys=pattern(9, seed), number=seed) for seed, name in enumerate("ab")}
        got = move(sent, only="b/keys")
        assert same(field(got["b"], "keys"), pattern(9, 1))
        if isinstance(sent["a"], collections.abc.Mapping):
            assert (type(got["a"]), dict(got["a"])) == (type(sent["a"]), {"number": 0})
        else:
            assert "a" not in got
        got = move(make(keys=pattern(9), number=pattern(5)), only="number")
        assert "keys" not in got if isinstance(got, collections.abc.Mapping) else got.keys is None

        own = np.zeros(9, np.uint8)
        got = move(sent, only="b/keys", out={"b": make(keys=own)})
        assert (field(got["b"], "keys") is own, field(got["b"], "number")) == (True, 1)
        assert same(own, pattern(9, 1))

    def test_it_is_content(self, source, reader, move, make):
        outcomes = [
            source.push(
                reader.address, key, make(keys=pattern(MIB), number=key.encode()), content="c"
            ).result()
            for key in ("first", "second")
        ]
        assert [outcome[reader.address] for outcome in outcomes] == ["copied", "shared"]
        assert [field(reader.take(key), "number") for key in ("first", "second")] == [b"first", b"second"]
        sent = make(keys=pattern(MIB), number=1)
        move(sent, content="got")
        for found in reader.lookup("c"), reader.lookup("got"), reader.keep("kept", sent):
            assert type(found) is type(sent)
            assert same(field(towline.to_torch(found), "keys"), pattern(MIB))


class TestDataclasses:
    def test_post_init_does_not_run_again(self, move):
        @towline.register_type
        @dataclasses.dataclass
        class Scaled:
            weight: torch.Tensor
            scale: dataclasses.InitVar[int]
            rows: int = dataclasses.field(init=False)

            def __post_init__(self, scale):
                self.weight = self.weight * scale
                self.rows, self._scale = len(self.weight), scale

            @functools.cached_property
            def total(self):
                return self.weight.sum()

        sent = Scaled(torch.ones(2), 3)
        assert sent.total == 6
        got = towline.to_torch(move(sent))
        assert "total" not in vars(got)
        assert (got.weight.tolist(), got.rows, got._scale, got.total) == ([3, 3], 2, 3, 6)

    def test_one_that_is_not_registered_is_refused_with_the_cure(self, source):
        towline.register_type(Step)
        child = dataclasses.make_dataclass("Child", [], bases=(Step,))
        with pytest.raises(towline.InvalidArgument, match=r'at "x": .*Child .*towline\.register_type'):
            source.put("key", {"x": child(1)})

    def test_a_dict_may_stand_for_one_at_either_end(self, move):
        towline.register_type(Step)
        out = {"keys": np.zeros(1)}
        assert move(Step(np.ones(1), number=3), out=out) is out
        assert out == {"keys": 1, "values": None, "number": 3}
        out = Step(np.zeros(1), "mine")
        assert move({"keys": np.ones(1), "number": 4}, out=out) is out
        assert out == Step(1, "mine", 4)

    def test_one_object_in_two_places_of_out_is_parted(self, move):
        towline.register_type(Step)
        assert move([Step(1), Step(2)], out=[Step(0)] * 2) == [Step(1), Step(2)]

    @pytest.mark.parametrize(
        ("data", "words"),
        [
            ({"keys": 1}, "the sender's has no field 'values'"),
            ({"keys": 1, "values": 2, "__class__": 4}, "no field '__class__'"),
            ({"keys": 1, "values": 2, "method": 4}, "no field 'method'"),
            ({"keys": 1, "values": 2, 5: 4}, "no field 5"),
            ([1, 2], "other than a dict"),
        ],
    )
    def test_a_peer_sets_nothing_but_attributes(self, data, words):
        cls = dataclasses.make_dataclass("Own", ["keys", "values"], namespace={"method": lambda self: 1})
        towline.register_type(cls, name="own")
        for out in None, _nesting.Flat(cls(0, 0), borrowed=True, is_out=True):
            with pytest.raises(towline.Unavailable, match=f"own cannot be rebuilt.*{words}"):
                _nesting.join(described("own", data), {}, out)


class TestMappings:
    @pytest.mark.parametrize("factory", [None, list, int])
    def test_a_defaultdict_keeps_its_factory(self, move, factory):
        towline.register_type(collections.defaultdict)
        got = towline.to_numpy(move(collections.defaultdict(factory, a=np.ones(1))))
        assert (type(got), got.default_factory, got) == (collections.defaultdict, factory, {"a": 1})

    def test_any_other_factory_is_refused_except_in_out(self, source, move):
        towline.register_type(collections.defaultdict)
        odd = collections.defaultdict(lambda: 7, a=np.zeros(1))
        with pytest.raises(towline.InvalidArgument, match=r"default_factory.*dict\(\)"):
            source.put("key", odd)
        assert move(collections.defaultdict(list, a=np.ones(1)), out=odd) is odd
        assert (odd["a"], odd["b"]) == (1, 7)

    def test_a_constructor_that_takes_something_else_is_an_error(self, move):
        @towline.register_type
        class Named(dict):
            def __init__(self, name, **entries):
                super().__init__(entries)

        with pytest.raises(towline.Unavailable, match="give flatten and rebuild"):
            move(Named("name", a=1))

    def test_those_of_transformers(self, move):
        from transformers import BatchEncoding, BatchFeature
        from transformers.modeling_outputs import BaseModelOutput

        for cls in BatchEncoding, BatchFeature, BaseModelOutput:
            towline.register_type(cls)
        hidden = torch.randn(2, 3)
        output = BaseModelOutput(last_hidden_state=hidden, hidden_states=(hidden + 1, hidden + 2))
        sent = [output, BatchFeature({"pixels": hidden}), BatchEncoding({"ids": hidden})]
        got = towline.to_torch(move(sent))
        assert list(map(type, got)) == list(map(type, sent))
        assert (list(got[0]), got[0].attentions) == (["last_hidden_state", "hidden_states"], None)
        for found in got[0].last_hidden_state, got[0][0], got[1].to("cpu").pixels, got[2].ids:
            assert torch.equal(found, hidden)

        part = towline.to_torch(move(output, only="hidden_states"))
        assert (part.last_hidden_state, list(part)) == (None, ["hidden_states"])
        assert torch.equal(part.hidden_states[1], hidden + 2)
        out = BaseModelOutput(last_hidden_state=torch.zeros(2, 3))
        assert move(output, only="last_hidden_state", out=out) is out
        assert torch.equal(out.last_hidden_state, hidden)


class TestOwnFunctions:
    def test_they_carry_what_would_be_refused_or_stripped(self, move):
        mode = enum.IntEnum("Mode", "FAST SLOW")
        towline.register_type(mode, flatten=int, rebuild=mode)
        towline.register_type(
            np.ma.MaskedArray,
            flatten=lambda array: (array.data, array.mask),
            rebuild=lambda data: np.ma.array(*towline.to_numpy(data[:1]), mask=towline.to_numpy(data[1])),
        )
        got = move([mode.SLOW, np.ma.array([1, 2], mask=[0, 1])])
        assert (got[0] is mode.SLOW, got[1].tolist()) == (True, [1, None])
        assert towline.to_torch(got)[1] is got[1]

    def test_a_class_that_was_sent_as_a_tensor_can_be_registered(self, move):
        class Raw(bytearray):
            pass

        _types.TENSOR_TYPES.add(Raw)
        assert type(move(Raw(b"abc"))) is towline.Tensor
        towline.register_type(Raw, flatten=memoryview, rebuild=Raw)
        got = move(Raw(b"abc"))
        assert (type(got), got) == (Raw, b"abc")

    def test_an_out_that_is_flattened_to_a_copy_is_not_passed_off_as_filled(self, move):
        towline.register_type(Cache, flatten=lambda cache: cache.keys.copy(), rebuild=Cache)
        assert move(Cache(np.ones(2)), out=Cache(np.zeros(2))).keys.tolist() == [1, 1]

    def test_a_flatten_that_fails_or_never_ends_is_refused(self, source):
        towline.register_type(Cache, flatten=lambda cache: cache.absent, rebuild=Cache)
        with pytest.raises(towline.InvalidArgument, match=r'at "x": .*Cache cannot be flattened.*absent'):
            source.put("key", {"x": Cache(1)})
        towline.register_type(Cache, flatten=lambda cache: Cache(1), rebuild=Cache)
        for use in functools.partial(source.put, "key"), towline.to_torch:
            with pytest.raises(towline.InvalidArgument, match="more than 64 deep"):
                use(Cache(1))

    def test_both_ends_have_the_same_limit_on_depth(self, source, move):
        towline.register_type(Pair)
        deepest = functools.reduce(lambda inner, _: Pair(inner), range(32), 1)
        assert towline.to_numpy(move(deepest)) == deepest
        with pytest.raises(towline.InvalidArgument, match="more than 64 deep"):
            source.put("key", [deepest])


@pytest.mark.parametrize("into_out", [False, True])
@pytest.mark.parametrize("call", ["get", "get_async", "take", "take_async"])
@pytest.mark.parametrize("fault", ["not_registered", "mismatch"])
def test_an_item_that_cannot_be_built_stays_for_a_retry(source, reader, call, into_out, fault):
    towline.register_type(Frozen, name="lab.Frozen")
    sent = {"x": pattern(MIB), "config": Frozen(1, 2)}
    if call.startswith("get"):
        source.put("key", sent)
    else:
        source.push(reader.address, "key", sent).result()
    del _types._by_label["lab.Frozen"]
    if fault == "mismatch":
        towline.register_type(Frozen, name="lab.Frozen", flatten=vars, rebuild=lambda data: data["absent"])

    def receive():
        where = [source.address, "key"] if call.startswith("get") else ["key"]
        found = getattr(reader, call)(*where, out={"x": np.zeros(MIB, np.uint8)} if into_out else None)
        return found.result() if call.endswith("async") else found

    with pytest.raises(towline.Unavailable, match=r"lab\.Frozen") as caught:
        receive()
    assert caught.value.reason == fault
    towline.register_type(Frozen, name="lab.Frozen")
    got = receive()
    assert got["config"] == Frozen(1, 2)
    assert same(got["x"], pattern(MIB))


@pytest.mark.parametrize("size", [9, MIB])
def test_a_chunk_of_an_unknown_type_stays_first_in_its_stream(source, reader, size):
    towline.register_type(Pair)
    with source.open_stream("key") as writer:
        for number in range(2):
            writer.write(Pair(pattern(size), number))
    del _types._by_label["test_types.Pair"]
    chunks = reader.read_stream(source.address, "key")
    for read in chunks.read, chunks.read, lambda: chunks.read_async().result():
        with pytest.raises(towline.Unavailable, match="Pair"):
            read()
    towline.register_type(Pair)
    assert [(chunk.number, same(chunk.keys, pattern(size))) for chunk in chunks] == [(0, True), (1, True)]


def test_a_description_leads_to_a_selection_of_fields(source, reader):
    towline.register_type(Step)
    source.put("key", Step(np.arange(6), b"raw", 3))
    found = reader.describe(source.address, "key")
    assert (found["keys"].shape, found["values"].nbytes, found["number"]) == ((6,), 3, 3)
    got = reader.get(source.address, "key", select={"keys": np.s_[4:]})
    assert (got.keys.numpy().tolist(), got.values, got.number) == ([4, 5], None, 3)


def test_the_description_is_as_the_wire_format_has_it():
    towline.register_type(Pair, name="P")
    flat = _nesting.Flat({"a": Pair(np.ones(1), torch.int8)}, borrowed=False)
    assert flat.metadata() == (
        b"\xc1tree1\x81\xa1a\x92\xd4\x04P\x82\xa4keys\xc7\x06\x01a/keys"
        b"\xa6number\x92\xc7\x0b\x04torch.dtype\xa4int8"
    )


def test_a_name_from_a_peer_is_only_looked_up(tmp_path, monkeypatch):
    (tmp_path / "from_the_wire.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(towline.Unavailable, match=r"from_the_wire\.Thing.*register_type"):
        _nesting.join(described("from_the_wire.Thing", {}), {}, None)
    assert "from_the_wire" not in sys.modules
    with pytest.raises(towline.Unavailable, match=r"type a\\x1b\[2J,"):
        _nesting.join(described("a\x1b[2J", {}), {}, None)
    monkeypatch.setitem(vars(torch), "__getattr__", pytest.fail)  # It imports submodules.
    for label, data in (
        *(("torch.dtype", name) for name in ("load", "absent", 3)),
        *(("torch.device", name) for name in ("abacus", 0)),
        ("torch.Size", [1.5]),
    ):
        with pytest.raises(towline.Unavailable, match=f"{label} cannot be rebuilt"):
            _nesting.join(described(label, data), {}, None)


def test_a_class_of_another_module_is_pointed_out():
    towline.register_type(Step)
    with pytest.raises(towline.Unavailable, match=r"If test_types\.Step is meant.*name="):
        _nesting.join(described("__main__.Step", {}), {}, None)


def test_a_class_of_the_main_script_reaches_a_spawned_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import collections, multiprocessing, towline
Point = towline.register_type(collections.namedtuple("Point", "x y"))
def read(address):
    print(towline.Node(pool=0).get(address, "key"))
if __name__ == "__main__":
    node = towline.Node(pool="1MiB")
    node.put("key", Point(1, 2))
    child = multiprocessing.get_context("spawn").Process(target=read, args=[node.address])
    child.start()
    child.join()
""")
    run = "import os, sys; os.execv(sys.executable, [sys.executable, sys.argv[1]])"
    assert run_script(run, str(script)) == "Point(x=1, y=2)"


@pytest.mark.parametrize(
    ("cls", "options", "words"),
    [
        (Step(1), {}, "takes a class"),
        (Cache, {}, "pass flatten and rebuild"),
        *(
            (dataclasses.make_dataclass("More", ["a"], bases=(base,)), {}, "pass flatten and rebuild")
            for base in (list, Exception, type("Slotted", (), {"__slots__": ("hidden",)}))
        ),
        (Cache, {"flatten": vars}, "needs both"),
        (Cache, {"flatten": vars, "rebuild": 3}, "needs both"),
        (dict, {"flatten": list, "rebuild": dict}, "fixed way"),
        (Pair, {"name": "test_types.Step"}, "another type is registered"),
        (Pair, {"name": "torch.dtype"}, "another type is registered"),
        (Pair, {"name": 3}, "name must be a str"),
    ],
)
def test_a_wrong_registration_changes_nothing(move, cls, options, words):
    towline.register_type(Step)
    with pytest.raises(towline.InvalidArgument, match=words):
        towline.register_type(cls, **options)
    assert repr(move([Step(1), Pair(2), {}])) == repr([Step(1), (2, 0), {}])


class TestTorchValues:
    VALUES = torch.bfloat16, torch.device("cuda:1"), torch.device("cpu"), torch.Size([2, 3]), torch.Size()

    def test_they_arrive_as_they_were(self, move):
        for sent in *self.VALUES, [*self.VALUES]:
            assert repr(towline.to_torch(move(sent))) == repr(sent)
        for stale in None, (2, 3), torch.int8, torch.Size([2, 4]):
            assert repr(move([*self.VALUES], out=[stale] * 5)) == repr([*self.VALUES])

    def test_torch_is_imported_only_for_what_needs_it(self, source):
        source.put("size", [torch.Size([2, 3])])
        source.put("dtype", [torch.int8])
        script = """
            import sys, towline
            node = towline.Node(pool=0)
            print(node.get(sys.argv[1], "size"), "torch" in sys.modules, node.get(sys.argv[1], "dtype"))
        """
        assert run_script(script, source.address) == "[(2, 3)] False [torch.int8]"


def test_an_outline_rebuilds_nothing_and_needs_no_registration():
    register_all()
    towline.register_type(Cache, flatten=vars, rebuild=pytest.fail)
    flat = _nesting.Flat([Cache(np.ones(1)), (Pair(b"raw", torch.int8),)], borrowed=False)
    del _types._by_label["test_types.Pair"]
    assert _nesting.outline(flat.metadata(), {"[0]/keys": "one", "[1]/[0]/keys": "two"}) == [
        {"keys": "one", "number": 0},
        ({"keys": "two", "number": torch.int8},),
    ]
    assert _nesting.outline(b"", {"": "lone"}) == "lone"


class TestConversions:
    def test_the_nesting_stays(self, move):
        got = move({"a": [np.ones(2, ml_dtypes.bfloat16), (np.int64(3), b"raw", None)], 7: "text"})
        assert repr(towline.to_torch(got)) == repr(
            {"a": [torch.ones(2).bfloat16(), (torch.tensor(3), b"raw", None)], 7: "text"}
        )
        assert repr(towline.to_numpy(got)) == repr(
            {"a": [np.ones(2, ml_dtypes.bfloat16), (np.array(3), b"raw", None)], 7: "text"}
        )
        assert towline.to_torch(move(np.arange(2))).tolist() == [0, 1]

    def test_other_values_pass(self):
        for value in None, torch.ones(1), np.ones(1), object(), Pair(1), Step(1):
            assert towline.to_torch(value) is towline.to_numpy(value) is value

    def test_an_error_has_the_path(self, move):
        got = move({"a": [torch.empty(2, dtype=torch.float4_e2m1fn_x2)]})
        with pytest.raises(towline.InvalidArgument, match=r'at "a/\[0\]": NumPy has no dtype'):
            towline.to_numpy(got)


def test_a_value_of_which_nothing_is_read_is_left_out(source, reader):
    class Quantized:
        def __init__(self, weight, bits):
            self.size, self.weight, self.bits = len(weight), weight, bits

    towline.register_type(
        Quantized,
        flatten=lambda one: {"weight": one.weight, "bits": one.bits},
        rebuild=lambda data: Quantized(**data),
    )
    source.put("key", {"fc": np.ones(2), "proj": Quantized(np.ones(3), 4)}, readers=2)
    assert list(reader.get(source.address, "key", only="fc")) == ["fc"]
    assert reader.get(source.address, "key", only="proj")["proj"].size == 3
