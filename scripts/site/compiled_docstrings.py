"""An extension of Griffe that gives the stub of `Tensor` the docstrings that its C++ binding has."""

from typing import Any

import griffe

import towline


class CompiledDocstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **others: Any) -> None:
        def copy(text: str | None, stub: griffe.Object) -> None:
            stub.docstring = griffe.Docstring(text or "", parent=stub, parser=loader.docstring_parser)

        tensor = pkg["_core.Tensor"]
        copy(towline.Tensor.__doc__, tensor)
        for name, member in vars(towline.Tensor).items():
            if isinstance(member, property):
                copy(member.__doc__, tensor[name])
            elif not name.startswith("_"):
                copy(member.__doc__.partition("\n\n")[2], tensor[name])  # nanobind starts with the signature.
