"""What an instance's KV cache looks like, whether another's fits it, and which rank has which heads."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

import towline


class Format(msgspec.Struct, frozen=True):
    """All that two ends must agree on about a layer. The names show in errors."""

    dtype: str
    block_size: int
    layout: str
    attention: str
    attention_backend: str
    # Of one block and one head, in bytes.
    page_shape: tuple[int, ...]


class Part(msgspec.Struct, frozen=True):
    """A layer's cache on one rank, or a component of that."""

    group: int
    heads: int
    format: Format


class Stage(msgspec.Struct, frozen=True):
    """Of the pipeline. The addresses are those of its tensor ranks."""

    addresses: list[str]
    parts: dict[str, Part]


class Geometry(msgspec.Struct, frozen=True, tag="towline-kv/1"):
    # Each start of an instance has its own.
    engine: str
    model: str
    tokens_left_out: int
    stages: list[Stage]

    @property
    def address(self) -> str:
        """That of the first rank, which speaks for the instance."""
        return self.stages[0].addresses[0]


class Share(NamedTuple):
    """Some heads that one rank of a decoder takes from one rank of a prefiller."""

    rank: int
    theirs: range
    own: range


def check_fit(own: Geometry, theirs: Geometry) -> None:
    """Raises unless a decoder like `own` can use the blocks of a prefiller like `theirs`."""
    if own.model != theirs.model:
        hint = "if these are the same weights, give both ends the same model_identity"
        raise _mismatch("model", own.model, theirs.model, hint)
    if own.tokens_left_out != theirs.tokens_left_out:
        raise _mismatch("lookahead of speculative decoding", own.tokens_left_out, theirs.tokens_left_out)
    offered = {name: (part, stage) for stage in theirs.stages for name, part in stage.parts.items()}
    for stage in own.stages:
        for name, part in stage.parts.items():
            if name not in offered:
                raise towline.InvalidArgument(f"the prefiller has no cache for {name}", reason="mismatch")
            other, other_stage = offered[name]
            for field in Format.__struct_fields__ if part.format != other.format else ():
                if (here := getattr(part.format, field)) != (there := getattr(other.format, field)):
                    raise _mismatch(f"{field.replace('_', ' ')} of {name}", here, there)
            sides = (len(stage.addresses), part.heads), (len(other_stage.addresses), other.heads)
            if not _are_the_same_heads(*sides):
                raise _mismatch(f"number of ranks and of heads for each in {name}", *sides)


def shares(rank: int, own: tuple[int, int], theirs: tuple[int, int]) -> Iterator[Share]:
    """Each side is a number of ranks, and the heads on each. Where ranks hold copies, one is read."""
    if own[1] == theirs[1]:
        yield Share(rank * theirs[0] // own[0], range(own[1]), range(own[1]))
        return
    # Side by side, the ranks of either side have all heads in order, each as often as the others.
    places = [(rank * own[1] + head) * _total(theirs) // _total(own) for head in range(own[1])]
    for other, found in itertools.groupby(range(own[1]), lambda head: places[head] // theirs[1]):
        heads = list(found)
        first = places[heads[0]] % theirs[1]
        yield Share(other, range(first, first + len(heads)), range(heads[0], heads[-1] + 1))


def _total(side: tuple[int, int]) -> int:
    return side[0] * side[1]


def _are_the_same_heads(*sides: tuple[int, int]) -> bool:
    fewer, more = sorted(sides, key=_total)
    has_copies = more[1] == 1 and _total(more) % _total(fewer) == 0
    return fewer[1] == more[1] or _total(fewer) == _total(more) or has_copies


def _mismatch(what: str, here: object, there: object, hint: str = "") -> towline.Error:
    return towline.InvalidArgument(
        f"the {what} is {here} here, but {there} at the prefiller", reason="mismatch", hint=hint
    )
