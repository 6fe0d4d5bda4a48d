"""What the demo moves: tensors, gathered into items of a bounded size."""

import math
from collections.abc import Iterator

import msgspec

import towline
from towline import _core
from towline.cli.stored import Stored

# These bound the pools and an item's description, however large a file is.
_MAX_ITEM_BYTES = 128 << 20
_MAX_ITEM_TENSORS = 1024
# A file with up to this many tensors gets an item, and so a speed, for each.
_FEW_TENSORS = 10

_ENCODER_OUTPUTS = {
    "Qwen2.5-VL 448x448": (256, 3584),
    "Qwen2.5-Omni 30 s": (750, 3584),
    "Qwen2.5-VL 1080p": (2691, 3584),
    "Qwen3-VL 1024x1024": (1024, 16384),
    "Qwen2.5-VL largest": (16384, 3584),
}
# One of eight ranks of Llama-3.1-70B after 4,096 tokens: blocks, tokens of a block, heads, head size.
_KV_SHAPE = (256, 16, 1, 128)
_KV_LAYERS = 80


class Item(msgspec.Struct, frozen=True):
    """What one put offers."""

    name: str
    # By their places in nested dicts, such as "layers/0/k". A tensor that is the whole item is at "".
    tensors: dict[str, Stored]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Workload(msgspec.Struct, frozen=True):
    path: str | None  # Without a file, the tensors hold random bytes.
    items: list[Item]
    notes: list[str]

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


def from_models() -> Workload:
    items = [Item(name, {"": Stored(name, "bfloat16", shape)}) for name, shape in _ENCODER_OUTPUTS.items()]
    places = [f"layers/{layer}/{half}" for layer in range(_KV_LAYERS) for half in "kv"]
    cache = Item("Llama-70B KV cache", {place: Stored(place, "bfloat16", _KV_SHAPE) for place in places})
    return Workload(None, [*items, cache], [])


def from_file(path: str) -> Workload:
    try:
        from towline.cli import files  # noqa: PLC0415 - it needs an extra.
    except ModuleNotFoundError as error:
        raise towline.Unavailable(
            f"reading a file needs the package {error.name}", hint="run: pip install 'towline[files]'"
        ) from None
    contents = files.describe(path)
    pieces = [piece for tensor in contents.tensors for piece in _pieces(tensor)]
    batches = [[piece] for piece in pieces] if len(pieces) <= _FEW_TENSORS else _batches(pieces)
    return Workload(path, [_item(batch) for batch in batches], contents.notes)


def _pieces(tensor: Stored) -> Iterator[Stored]:
    """Cuts a tensor that is too large for one item into runs of whole rows, along the first axis that can."""
    if tensor.nbytes <= _MAX_ITEM_BYTES:
        yield tensor
        return
    shape = tensor.shape
    strides = [math.prod(shape[axis + 1 :]) * _core.item_size(tensor.dtype) for axis in range(len(shape))]
    axis = next(axis for axis, stride in enumerate(strides) if stride <= _MAX_ITEM_BYTES)
    step = _MAX_ITEM_BYTES // strides[axis]
    runs = [min(left, step) for left in range(shape[axis], 0, -step)] * math.prod(shape[:axis])
    offset = tensor.offset
    for number, rows in enumerate(runs, 1):
        name = f"{tensor.name} (part {number} of {len(runs)})"
        yield Stored(name, tensor.dtype, (rows, *shape[axis + 1 :]), offset, tensor.is_swapped)
        offset += rows * strides[axis]


def _batches(tensors: list[Stored]) -> list[list[Stored]]:
    batches: list[list[Stored]] = [[]]
    room = _MAX_ITEM_BYTES
    for tensor in tensors:
        if tensor.nbytes > room or len(batches[-1]) == _MAX_ITEM_TENSORS:
            batches.append([])
            room = _MAX_ITEM_BYTES
        batches[-1].append(tensor)
        room -= tensor.nbytes
    return batches


def _item(batch: list[Stored]) -> Item:
    if len(batch) == 1:
        return Item(batch[0].name, {"": batch[0]})
    # By number, as a name from a file may be empty, very long or contain "/".
    return Item(f"{batch[0].name}, ...", {str(number): tensor for number, tensor in enumerate(batch)})
