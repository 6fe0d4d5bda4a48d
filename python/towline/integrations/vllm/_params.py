"""The fields of `ec_transfer_params` that the stock proxy carries. Clients can write them too."""

from typing import Any

import msgspec

_FIELD = "towline"


class Handle(msgspec.Struct, omit_defaults=True):
    """What an encoder's answer says of one output. It has a key if that was pushed."""

    address: str
    key: str | None = None
    width: int | None = None
    hidden_size: int | None = None

    def add_to(self, entry: dict[str, Any]) -> None:
        entry[_FIELD] = msgspec.to_builtins(self)


def handle_of(request: Any, identifier: str) -> Handle | None:
    try:
        return msgspec.convert(_params(request)[identifier][_FIELD], Handle)
    except (KeyError, TypeError, msgspec.ValidationError):
        return None


def has_handles(request: Any) -> bool:
    return any(isinstance(entry, dict) and _FIELD in entry for entry in _params(request).values())


def consumer_of(request: Any) -> str | None:
    """The address from the proxy's `--ec-consumer-zmq-addrs`."""
    address = _params(request).get("consumer_zmq")
    return address if isinstance(address, str) and address else None


def _params(request: Any) -> dict[str, Any]:
    params = request.ec_transfer_params
    return params if isinstance(params, dict) else {}
