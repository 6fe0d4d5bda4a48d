"""Gives a whole item in the tensors of one library."""

from collections.abc import Callable, Mapping
from typing import Any

from towline import _limits, _tree, _types
from towline._core import Tensor
from towline._errors import Error, InvalidArgument, about


def to_torch(item: object) -> Any:
    """Returns the item with a torch view in the place of each `Tensor`.

    Args:
        item: A received item, which is left as it is.

    Returns:
        The same nesting, with `tensor.torch()` for each `Tensor`, also inside registered types. All other
        values are passed on unchanged.
    """
    return _Conversion(Tensor.torch).of(item, ())


def to_numpy(item: object) -> Any:
    """Returns the item with a NumPy view in the place of each `Tensor`.

    Args:
        item: A received item, which is left as it is.

    Returns:
        The same nesting, with `tensor.numpy()` for each `Tensor`, also inside registered types. All other
        values are passed on unchanged.

    Raises:
        InvalidArgument: A tensor lies on a GPU, or has a dtype that NumPy lacks.
    """
    return _Conversion(Tensor.numpy).of(item, ())


class _Conversion:
    def __init__(self, view: Callable[[Tensor], object]) -> None:
        self._view = view
        self._views = 0

    def of(self, value: Any, path: tuple[object, ...]) -> object:
        kind = type(value)
        if kind in _tree.PLAIN:
            return value
        if kind is Tensor:
            return self._of_tensor(value, path)
        codec = _types.codec_of(kind)
        if codec is None and not isinstance(value, list | tuple | Mapping):
            return value
        if len(path) > _limits.DEPTH:
            raise InvalidArgument(f"the item is nested more than {_limits.DEPTH} deep, or contains itself")
        before = self._views
        data: object
        if codec is not None:
            data = self.of(codec.flatten(value), (*path, ...))
        elif isinstance(value, Mapping):
            data = {key: self.of(part, (*path, key)) for key, part in value.items()}
        else:
            parts = [self.of(part, (*path, [index])) for index, part in enumerate(value)]
            data = tuple(parts) if isinstance(value, tuple) else parts
        if self._views == before and kind not in (dict, list, tuple):
            return value
        return data if codec is None else codec.like(value, data)

    def _of_tensor(self, tensor: Tensor, path: tuple[object, ...]) -> object:
        self._views += 1
        try:
            return self._view(tensor)
        except Error as error:
            place = "/".join(str(step) for step in path if step is not ...)
            raise about(f'at "{place}"', error) if place else error from None
