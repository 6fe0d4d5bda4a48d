"""What the demo's first process asks of its workers, and their replies. Tensors never travel this way."""

from typing import Any, TypeAlias

import msgspec

from towline.cli.demo.workload import Item


class Fingerprint(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    sha256: str


class Message(msgspec.Struct, tag=True):
    pass


class Start(Message):
    options: dict[str, Any]


class Started(Message):
    address: str


class Load(Message):
    """Has the sender replace the item in its pool."""

    item: Item
    path: bytes | None  # Bytes, as a file's name need not be valid Unicode.


class Loaded(Message):
    fingerprints: dict[str, Fingerprint]


class Put(Message):
    key: str
    readers: int


class Settle(Message):
    """Has the sender wait for its put to end."""


class Done(Message):
    pass


class Get(Message):
    address: str
    key: str


class Got(Message):
    fingerprints: dict[str, Fingerprint]
    seconds: float
    transport: str
    reason: str


Request: TypeAlias = Start | Load | Put | Settle | Get
Reply: TypeAlias = Started | Loaded | Done | Got
