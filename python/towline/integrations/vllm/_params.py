"""What the stock proxy carries from encoders to consumers. Clients can write it too."""

import re
from typing import Annotated, Any

import msgspec

_FIELD = "towline"
# The proxy's id for a part of a chat completion, and of a request of tokens.
_PART = re.compile(r"(.+):(\d+(?=:[0-9a-f]{6}\b)|e:[0-9a-f]{32})")


class Lease(msgspec.Struct, frozen=True):
    """The encoder keeps an output while a consumer renews this within each period of `seconds`."""

    key: str
    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)]


class Handle(msgspec.Struct, omit_defaults=True):
    """What an encoder's answer says of one output. It has a key if that was pushed."""

    address: str
    key: str | None = None
    width: Annotated[int, msgspec.Meta(gt=0, le=1 << 20)] | None = None
    hidden_size: int | None = None
    lease: Lease | None = None
    # Their version, which is empty for those that the encoder started with.
    weights: str = ""

    def add_to(self, entry: dict[str, Any]) -> None:
        entry[_FIELD] = msgspec.to_builtins(self)


def withdraw(entry: dict[str, Any]) -> None:
    """Without metadata the proxy leaves the media in the request, for the consumer to encode."""
    entry.pop(_FIELD, None)
    entry["metadata"] = {}


def handle_of(request: Any, identifier: str) -> Handle | None:
    try:
        return msgspec.convert(_params(request)[identifier][_FIELD], Handle)
    except (KeyError, TypeError, msgspec.ValidationError):
        return None


def announced(request: Any) -> list[str]:
    """The identifiers that have a handle."""
    return [name for name, entry in _params(request).items() if isinstance(entry, dict) and _FIELD in entry]


def has_entry(request: Any, identifier: str) -> bool:
    return identifier in _params(request)


def consumer_of(request: Any) -> str | None:
    """The address from the proxy's `--ec-consumer-zmq-addrs`."""
    address = _params(request).get("consumer_zmq")
    return address if isinstance(address, str) and address else None


def part_of(request: Any) -> tuple[str, str] | None:
    """The proxy splits a client's request for the encoders. Gives the whole's id and the part's index."""
    match = _PART.match(request.request_id)
    return (match[1], match[2]) if match else None


def _params(request: Any) -> dict[str, Any]:
    params = request.ec_transfer_params
    return params if isinstance(params, dict) else {}
