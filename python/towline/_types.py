"""The classes that keep their type on the way. A peer only names one, and the name is only looked up."""

import collections
import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from towline import _arguments, _codecs, _core, _tree, _views
from towline._codecs import Codec
from towline._errors import InvalidArgument, Unavailable
from towline._pages import Pages
from towline._text import printable

_Class = TypeVar("_Class", bound=type)
_BUILT_IN = _tree.PLAIN | {bytes, dict, list, tuple, _core.Tensor, Pages}

# The first types that have turned out to be no containers and no plain values, which need not be asked again.
TENSOR_TYPES: set[type] = set()


def _torch_dtype(name: str) -> object:
    torch = _views.module("torch", "a torch.dtype")
    dtype = vars(torch).get(name)  # Its `getattr` would import a submodule of that name.
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r:.100}")
    return dtype


def _torch_device(name: str) -> object:
    return _views.module("torch", "a torch.device").device(str.__str__(name))


def _torch_size(extents: list[int]) -> object:
    """A process without torch gets the tuple that equals it."""
    if type(extents) is not list or not {int}.issuperset(map(type, extents)):
        raise ValueError("it is no list of integers")
    return getattr(sys.modules.get("torch"), "Size", tuple)(extents)


OF_TORCH = {
    codec.name: codec
    for codec in (
        _codecs.Custom(None, "torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _torch_dtype),
        _codecs.Custom(None, "torch.device", str, _torch_device),
        _codecs.Custom(None, "torch.Size", list, _torch_size),
    )
}
_OF_TORCH_BY_CLASS_NAME = {name.removeprefix("torch."): codec for name, codec in OF_TORCH.items()}
_by_type: dict[type, Codec] = {}
_by_label: dict[str, Codec] = dict(OF_TORCH)


def register_type(
    cls: _Class,
    *,
    flatten: Callable[[Any], Any] | None = None,
    rebuild: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> _Class:
    """Lets values of a class keep their type when they are sent. Call it in both processes.

    A dataclass, a namedtuple or a mapping needs only `cls`, so the function also works as a decorator. Any
    other class needs `flatten` and `rebuild`. See [Your own types](data.md#your-own-types).

    Args:
        cls: The class. Its subclasses are not covered.
        flatten: A function that turns a value into data that Towline can send.
        rebuild: A function that turns such data back into a value.
        name: The name by which both processes know the class. The default is its module and its own name.

    Returns:
        `cls`, unchanged.

    Raises:
        InvalidArgument: The class needs `flatten` and `rebuild`, or another class has that name.
    """
    if not isinstance(cls, type):
        raise InvalidArgument(f"register_type takes a class, not {_arguments.shown(cls)}")
    own_name = _name_of(cls)
    if cls in _BUILT_IN or own_name in (*OF_TORCH, "numpy.ndarray", "torch.Tensor"):
        if (flatten, rebuild, name) != (None, None, None):
            raise InvalidArgument(f"{own_name} has a fixed way to travel", hint="register a subclass of it")
        return cls
    codec = _codec(cls, _arguments.optional(name, "name") or own_name, flatten, rebuild)
    variants = {variant.name: variant for variant in codec.variants()}
    for label in variants:
        # A class that is defined anew, as in a notebook, takes the place of the earlier one.
        if (earlier := _by_label.get(label)) and (label in OF_TORCH or _name_of(earlier.cls) != own_name):
            raise InvalidArgument(f"another type is registered as {label}", hint="choose another name")
    _by_label.update(variants)
    _by_type[cls] = codec
    TENSOR_TYPES.discard(cls)
    return cls


def _name_of(cls: type) -> str:
    # multiprocessing gives the main script another name in the processes that it spawns.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}.{cls.__qualname__}"


def _codec(cls: type, name: str, flatten: Any, rebuild: Any) -> Codec:
    if flatten is not None or rebuild is not None:
        if not (callable(flatten) and callable(rebuild)):
            raise InvalidArgument(f"{name} needs both flatten and rebuild, and each must be a function")
        return _codecs.Custom(cls, name, flatten, rebuild)
    if dataclasses.is_dataclass(cls):
        if issubclass(cls, dict):
            return _codecs.DataclassDict(cls, name)
        if _has_only_attributes(cls):
            return _codecs.Dataclass(cls, name)
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _codecs.NamedTuple(cls, name)
    elif issubclass(cls, collections.defaultdict):
        return _codecs.DefaultDict(cls, name)
    elif issubclass(cls, Mapping) and not hasattr(cls, "toarray"):  # One of SciPy's arrays is a dict.
        return _codecs.Mapping(cls, name)
    raise InvalidArgument(
        f"{name} is no plain dataclass, namedtuple or mapping", hint="pass flatten and rebuild for it"
    )


def _has_only_attributes(cls: Any) -> bool:
    """Whether a dataclass keeps nothing in a built-in base, or in slots that are no fields."""
    slots = {
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member)
    }
    built_in = int, float, str, bytes, list, tuple, set, frozenset
    return not issubclass(cls, built_in) and slots <= {field.name for field in dataclasses.fields(cls)}


def codec_of(kind: type) -> Codec | None:
    codec = _by_type.get(kind)
    if codec is None and kind.__module__ == "torch":
        return _OF_TORCH_BY_CLASS_NAME.get(kind.__name__)
    return codec


def is_mapping(label: str) -> bool:
    return label in _by_label and _by_label[label].is_mapping


def codec_for(label: str) -> Codec:
    if codec := _by_label.get(label):
        return codec
    hint = "call towline.register_type for it, and repeat the call"
    ending = label.rpartition(".")[2]
    if twins := [known for known in list(_by_label) if known.rpartition(".")[2] == ending]:
        hint += f". If {twins[0]} is meant, register it with the same name= at both ends"
    raise Unavailable(
        f"the item has a value of type {printable(label[:300])}, which this process has not registered",
        reason="not_registered",
        hint=hint,
    )
