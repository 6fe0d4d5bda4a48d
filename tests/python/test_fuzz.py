"""The properties of scripts/stress fuzz, on the same few thousand damaged inputs in every run."""

import importlib
import pathlib
import random

import pytest

ROUNDS = 600


@pytest.fixture
def parsers(monkeypatch, torch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "fuzz")
    return importlib.import_module("python_parsers").PARSERS


def damaged(seeds, dice):
    data = bytearray(dice.choice(seeds))
    for _ in range(dice.randint(1, 3)):
        at, other = dice.randint(0, len(data)), dice.choice(seeds)
        patch = dice.choice(
            [b"", dice.randbytes(1), other[dice.randrange(len(other)) :][: dice.randint(1, 9)]]
        )
        data[at : at + dice.choice([0, 1, len(patch)])] = patch
    return bytes(data)


def test_each_parser_keeps_its_properties_under_damage(parsers):
    for name, (check, seeds) in parsers.items():
        dice = random.Random(name)
        for data in [*seeds, *(damaged(seeds, dice) for _ in range(ROUNDS))]:
            try:
                check(data)
            except Exception as error:
                raise AssertionError(f"{name} fails on {data!r}") from error
