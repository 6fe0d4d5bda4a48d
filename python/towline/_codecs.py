"""How each kind of class becomes plain nested data, and is made again from that."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from towline._errors import Unavailable

_FACTORIES = None, bool, int, float, str, bytes, list, tuple, dict, set


class Codec:
    """`flatten` and `label` raise ValueError for a value that would lose a part of its meaning."""

    has_entries = True
    """Whether the data is a dict of the value's own fields or entries."""
    is_mapping = False

    def __init__(self, cls: Any, name: str) -> None:
        self.cls, self.name = cls, name

    def flatten(self, value: Any) -> Any:
        raise NotImplementedError

    def _rebuild(self, data: Any) -> Any:
        raise NotImplementedError

    def rebuild(self, data: object) -> Any:
        try:
            return self._rebuild(data)
        except Exception as error:  # The class's own code may raise anything.
            raise self._mismatch(error) from error

    def check(self, data: dict[Any, Any]) -> None:
        """Raises what `rebuild` would if the sender's class has other fields."""

    def label(self, value: Any) -> str:
        """The name that a value travels under."""
        return self.name

    def variants(self) -> Iterable["Codec"]:
        """The codec for each label."""
        return [self]

    def like(self, value: Any, data: object) -> Any:
        """A new value that has `data`, and is otherwise as `value` is."""
        return self.rebuild(data)

    def updated(self, value: Any, data: Any) -> Any:
        """`value` itself with those entries, if its class allows that."""
        return self.like(value, data)

    def _mismatch(self, error: Exception) -> Unavailable:
        return Unavailable(
            f"the item's {self.name} cannot be rebuilt here: {type(error).__name__}: {error!s:.300}",
            reason="mismatch",
            hint="define and register it in the same way at both ends",
        )


class Custom(Codec):
    has_entries = False

    def __init__(
        self, cls: Any, name: str, flatten: Callable[[Any], Any], rebuild: Callable[[Any], Any]
    ) -> None:
        super().__init__(cls, name)
        self._functions = flatten, rebuild

    def flatten(self, value: Any) -> Any:
        return self._functions[0](value)

    def _rebuild(self, data: Any) -> Any:
        return self._functions[1](data)


class _Record(Codec):
    _fields: Sequence[str]

    def check(self, data: dict[Any, Any]) -> None:
        try:
            self._check(data)
        except ValueError as error:
            raise self._mismatch(error) from None

    def _check(self, data: object) -> None:
        entries = _entries(data)
        for name in self._fields:
            if name not in entries:
                raise ValueError(f"the sender's has no field {name!r}")
        for name in entries:
            if name not in self._fields and not self._is_attribute(name):
                raise ValueError(f"it has no field {name!r:.100}")

    def _is_attribute(self, name: object) -> bool:
        return False


class NamedTuple(_Record):
    def __init__(self, cls: Any, name: str) -> None:
        super().__init__(cls, name)
        self._fields = cls._fields

    def flatten(self, value: Any) -> Any:
        return dict(zip(self._fields, value, strict=True))

    def _rebuild(self, data: Any) -> Any:
        self._check(data)
        return tuple.__new__(self.cls, [data[name] for name in self._fields])


class Dataclass(_Record):
    """Restores the attributes without `__init__`, as `__post_init__` has already done its work on them."""

    def __init__(self, cls: Any, name: str) -> None:
        super().__init__(cls, name)
        self._fields = [field.name for field in dataclasses.fields(cls)]

    def flatten(self, value: Any) -> Any:
        data = {name: getattr(value, name) for name in self._fields}
        for name, part in getattr(value, "__dict__", {}).items():
            if name in data or name.startswith("__"):
                continue
            if self._is_attribute(name):
                data[name] = part
            elif not isinstance(inspect.getattr_static(self.cls, name), functools.cached_property):
                raise ValueError(f"its attribute {name!r} hides a method or a property")
        return data

    def _rebuild(self, data: Any) -> Any:
        self._check(data)
        return self._assigned(object.__new__(self.cls), data)

    def updated(self, value: Any, data: Any) -> Any:
        return self.rebuild(data) if self.cls.__dataclass_params__.frozen else self._assigned(value, data)

    def _assigned(self, value: object, data: Any) -> object:
        for name, part in data.items():
            object.__setattr__(value, name, part)
        return value

    def _is_attribute(self, name: object) -> bool:
        """Whether a peer may set it, as that replaces no method and runs no code."""
        if not isinstance(name, str) or name.startswith("__") or not self.cls.__dictoffset__:
            return False
        return not hasattr(type(inspect.getattr_static(self.cls, name, None)), "__get__")


class Mapping(Codec):
    is_mapping = True

    def flatten(self, value: Any) -> Any:
        return dict(value.items())

    def _rebuild(self, data: Any) -> Any:
        keys = set(_entries(data))
        value = self._made(data)
        if set(value.keys()) != keys:
            raise ValueError("its constructor does not take a dict of entries; give flatten and rebuild")
        return value

    def _made(self, data: dict[Any, Any]) -> Any:
        return self.cls(data)


class DataclassDict(Mapping):
    """A dict whose entries are its fields that are not None, as transformers' ModelOutput is."""

    def flatten(self, value: Any) -> Any:
        data = super().flatten(value)
        for field in dataclasses.fields(value):
            if getattr(value, field.name) is not data.get(field.name):
                raise ValueError(f"its field {field.name!r} differs from its entry of that name")
        return data

    def _made(self, data: dict[Any, Any]) -> Any:
        value = self.cls.__new__(self.cls)
        for field in dataclasses.fields(self.cls):
            object.__setattr__(value, field.name, data.get(field.name))
        for key, part in data.items():
            # Setting an entry may set the attribute too.
            if not isinstance(key, str) or (key not in vars(value) and hasattr(self.cls, key)):
                raise ValueError(f"it has no field {key!r:.100}")
            value[key] = part
        return value


class DefaultDict(Mapping):
    """The label has the factory, which must be one that both ends know."""

    def __init__(self, cls: Any, name: str, factory: Any = None) -> None:
        super().__init__(cls, name)
        self._factory = factory

    def label(self, value: Any) -> str:
        if value.default_factory not in _FACTORIES:
            raise ValueError("its default_factory is no built-in type; send a dict() of it")
        return self._label(value.default_factory)

    def variants(self) -> Iterable[Codec]:
        return [DefaultDict(self.cls, self._label(factory), factory) for factory in _FACTORIES]

    def like(self, value: Any, data: object) -> Any:
        return DefaultDict(self.cls, self.name, value.default_factory).rebuild(data)

    def _label(self, factory: type | None) -> str:
        return self.name if factory is None else f"{self.name}({factory.__name__})"

    def _made(self, data: dict[Any, Any]) -> Any:
        value = self.cls.__new__(self.cls)
        collections.defaultdict.__init__(value, self._factory, data)
        return value


def _entries(data: object) -> dict[Any, Any]:
    if not isinstance(data, dict):
        raise ValueError("the sender has flattened it to something other than a dict")
    return data
