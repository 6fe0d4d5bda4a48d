"""The names of entries, which are vLLM's own in every kind of store."""

from dataclasses import dataclass

import torch

from towline import _arguments


@dataclass(frozen=True)
class Namespace:
    """All that decides an encoder's output, apart from its input."""

    model: str
    revision: str
    dtype: torch.dtype
    encoder: str = "encoder:default"
    prefix: str = ""

    def key(self, identifier: str) -> str:
        return (
            f"{self.prefix}{'@' if self.prefix else ''}embedding@model:{self.model}"
            f"@revision:{self.revision or 'default'}@encoder:{self.encoder}@dtype:{self.dtype}"
            f"@protocol:v3@id:{_arguments.text(identifier, 'the identifier')}"
        )
