"""Gives the containers of an `out` the sender's plain values, once its tensors have been filled."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from towline import _types
from towline._codecs import Codec
from towline._pages import Pages
from towline._tree import PLAIN


@dataclass
class Typed:
    """A value of a registered type, which is rebuilt only if `out` has none that can stand for it."""

    codec: Codec
    data: Any


def refill(old: Any, new: Any, seen: set[int]) -> object:
    """Makes the containers of `old` hold what those of `new` do, and a dict its other entries too.

    What cannot change is replaced if it must, and so is a container that `seen` shows to be in use elsewhere.
    """
    kind = type(new)
    if kind in PLAIN and not isinstance(old, Pages):
        return old if _is_same(old, new) else new
    if kind is dict or kind is list or kind is Typed:
        if id(old) in seen:
            return _rebuilt(new)
        seen.add(id(old))
    if isinstance(old, Pages):
        old.tensors = refill(old.tensors, new, seen)
        return old
    own = _types.codec_of(type(old))
    if kind is Typed:
        if not new.codec.has_entries:
            return old if _is_like(old, new) else _rebuilt(new)
        is_fit = isinstance(old, Mapping) if own is None else own.cls is new.codec.cls
        if not is_fit or type(new.data) is not dict:
            return _rebuilt(new)
        new.codec.check(new.data)
        return _with_entries(old, own, new.data, seen)
    if kind is dict:
        if own is None or own.is_mapping:
            is_fit = isinstance(old, Mapping)
        else:
            is_fit = own.has_entries and new.keys() <= own.flatten(old).keys()
        return _with_entries(old, own, new, seen) if is_fit else _rebuilt(new)
    if own is None and isinstance(old, list | tuple) and (kind is list or kind is tuple):
        parts = [refill(*pair, seen) for pair in zip(old, new, strict=False)]
        parts += _rebuilt(list(new[len(old) :]))
        if isinstance(old, list):
            old[:] = parts
        elif list(map(id, old)) != list(map(id, parts)):
            return tuple(parts)
        return old
    return _rebuilt(new)


def _with_entries(old: Any, codec: Codec | None, new: dict[Any, Any], seen: set[int]) -> object:
    had = old if codec is None or codec.is_mapping else codec.flatten(old)
    entries = {key: refill(had.get(key), part, seen) for key, part in new.items()}
    if had is old and isinstance(old, MutableMapping):
        for key, part in entries.items():
            old[key] = part
        return old
    if codec is None:
        return {**had, **entries}
    is_unchanged = all(key in had and had[key] is part for key, part in entries.items())
    return old if is_unchanged else codec.updated(old, {**had, **entries})


def _rebuilt(new: Any) -> Any:
    kind = type(new)
    if kind is Typed:
        return new.codec.rebuild(_rebuilt(new.data))
    if kind is dict:
        return {key: part if type(part) in PLAIN else _rebuilt(part) for key, part in new.items()}
    if kind is list or kind is tuple:
        return kind([part if type(part) in PLAIN else _rebuilt(part) for part in new])
    return new


def _is_like(old: Any, new: Any) -> bool:
    """Whether `old` has the plain values of `new`, and the very tensors that were filled."""
    if isinstance(old, Pages):
        return _is_like(old.tensors, new)
    kind = type(new)
    if kind is Typed:
        own = _types.codec_of(type(old))
        is_same_type = own is not None and (own is new.codec or type(old) is new.codec.cls)
        return is_same_type and _is_like(new.codec.flatten(old), new.data)
    if kind is dict:
        has_same_keys = isinstance(old, Mapping) and list(old) == list(new)
        return has_same_keys and all(_is_like(old[key], part) for key, part in new.items())
    if kind is list or kind is tuple:
        return isinstance(old, kind) and len(old) == len(new) and all(map(_is_like, old, new))
    return _is_same(old, new) if kind in PLAIN else old is new


def _is_same(old: object, new: object) -> bool:
    if type(old) is not type(new) or old != new:
        return False
    return type(old) is not float or repr(old) == repr(new)  # 0.0 equals -0.0.
