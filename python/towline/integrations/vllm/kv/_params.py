"""What routers carry in `kv_transfer_params`, and the keys that follow from it. Clients can write it too."""

import array
import hashlib
from typing import Annotated, Any

import msgspec

import towline
from towline import _arguments
from towline._addresses import split_host

GEOMETRY_KEY = "kv/geometry"

_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Reference(msgspec.Struct, frozen=True):
    """A prefiller's answer has the two ids. A router that does not wait for that gives a `transfer_id`."""

    remote_host: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    remote_engine_id: _Id | None = None
    remote_request_id: _Id | None = None
    transfer_id: _Id | None = None

    @property
    def address(self) -> str:
        return _arguments.address((self.remote_host, self.remote_port))

    @property
    def is_early(self) -> bool:
        """Whether the prefiller may not have offered its blocks yet."""
        return self.remote_request_id is None


def flag(request: Any, name: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(name))


def reference_of(request: Any) -> Reference:
    hint = (
        "pass the decoder the kv_transfer_params of the prefiller's answer, and run Towline's connector there"
    )
    try:
        reference = msgspec.convert(request.kv_transfer_params, Reference, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise towline.InvalidArgument(f"kv_transfer_params is wrong: {error}", hint=hint) from None
    if not (reference.remote_request_id or reference.transfer_id):
        raise towline.InvalidArgument("kv_transfer_params has no remote_request_id or transfer_id", hint=hint)
    return reference


def offer_id_of(request: Any, reference: Reference) -> str:
    return reference.remote_request_id or _early_id(request, reference.transfer_id)


def early_id_of(request: Any) -> str | None:
    """The id under which a decoder may already wait. Routers that wait for the answer send NIXL's fields."""
    params = request.kv_transfer_params
    try:
        transfer_id = (
            None if "remote_block_ids" in params else msgspec.convert(params.get("transfer_id"), _Id)
        )
        return transfer_id and _early_id(request, transfer_id)
    except (msgspec.ValidationError, UnicodeError):
        return None


def completion_of(request_id: str) -> str | None:
    """vLLM makes a request of each of a completion's `n` samples. Gives the id that those have in common."""
    index, _, completion = request_id.partition("_")
    return completion if index.isdecimal() and completion else None


def answer(address: str, engine: str, offer_id: str) -> dict[str, Any]:
    host, port = split_host(address)
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_host": host,
        "remote_port": port,
        "remote_engine_id": engine,
        "remote_request_id": offer_id,
    }


def claim_key(offer_id: str) -> str:
    return f"kv/claim/{offer_id}"


def start_key(offer_id: str) -> str:
    """An empty item, which tells an early decoder that the blocks are being written."""
    return f"kv/start/{offer_id}"


def blocks_key(request: Any, offer_id: str) -> str:
    """Each end works it out from its own prompt, so that a reference opens nothing for another."""
    return f"kv/{offer_id}/{_digest(request, None)}"


def _early_id(request: Any, transfer_id: str | None) -> str:
    """All prompts of one completion have the same `transfer_id`."""
    return _digest(request, transfer_id)


def _digest(request: Any, salt: str | None) -> str:
    digest = hashlib.sha256(
        msgspec.msgpack.encode([salt, request.lora_request and request.lora_request.lora_name])
    )
    digest.update(array.array("q", request.all_token_ids[: request.num_prompt_tokens]))
    return digest.hexdigest()[:32]
