"""A decoder's worker: it reads its own layers and heads straight into its blocks."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

import towline
from towline._text import printable
from towline.integrations.vllm._messages import log
from towline.integrations.vllm.kv._cache import Cache
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Geometry, shares
from towline.integrations.vllm.kv._messages import Load


class _Read(NamedTuple):
    """What one get takes from one item of one rank of a prefiller."""

    address: str
    their_group: int
    own_group: int
    heads: range


@dataclass
class _Loading:
    ops: list[towline.Op]
    has_failed: bool = False


class Receiver:
    def __init__(self, node: towline.Node, cache: Cache, config: Config, rank: int) -> None:
        self._node, self._cache, self._config, self._rank = node, cache, config, rank
        self._loads: dict[str, _Loading] = {}
        self._unfenced: list[str] = []
        self._reads_from = functools.lru_cache(256)(self._plan_reads)

    def start(self, load: Load) -> None:
        loading = self._loads[load.request] = _Loading([], has_failed=not load.geometry)
        try:
            with load.origin.traced():
                loading.ops.extend(self._gets(load) if load.geometry else ())
        except towline.Error as error:
            self._fail(load.request, error)

    def abort(self, request: str) -> None:
        if loading := self._loads.get(request):
            loading.has_failed = True
            for op in loading.ops:
                op.cancel_async()

    def poll(self) -> KVConnectorTransferResults:
        """A load is reported once none of its bytes can land, as vLLM may then reuse the blocks at once."""
        results = KVConnectorTransferResults()
        for request, loading in list(self._loads.items()):
            for op in [op for op in loading.ops if op.done()]:
                try:
                    op.result()
                except towline.Error as error:
                    self._fail(request, error)
                    if isinstance(error, towline.Unfenced):
                        self._unfenced.append(request)
                loading.ops.remove(op)
            if not loading.ops:
                results.finished_recving.add(request)
                if self._loads.pop(request).has_failed:
                    results.failed_recving.add(request)
        return results

    def take_unfenced(self) -> list[str]:
        taken, self._unfenced = self._unfenced, []
        return taken

    def _fail(self, request: str, error: towline.Error) -> None:
        if not self._loads[request].has_failed:
            is_stale = isinstance(error, towline.NotFound)
            cause = (
                "the reference is stale, or is that of another prompt or an earlier run. " if is_stale else ""
            )
            log.error("The KV cache of %s cannot be loaded: %s%s", printable(request), cause, error)
        self.abort(request)

    def _gets(self, load: Load) -> Iterator[towline.Op]:
        between = (slice(None),) * (self._cache.head_dim - 1)
        for read, tensors in self._reads_from(load.geometry).items():
            if not (span := load.spans[read.own_group]).blocks:
                continue
            blocks = slice(-len(span.blocks) - span.omitted, -span.omitted or None)
            yield self._node.get_async(
                read.address,
                f"{load.key}/{read.their_group}",
                timeout=self._config.prefill_timeout if load.is_early else 0,
                out=towline.pages(dict(tensors), span.blocks),
                select=(blocks, *between, slice(read.heads.start, read.heads.stop)),
                only=tensors,
                group=load.origin.group,
            )

    def _plan_reads(self, geometry: bytes) -> dict[_Read, dict[str, torch.Tensor]]:
        ranks = self._config.vllm.parallel_config.tensor_parallel_size
        reads: dict[_Read, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for stage in msgspec.msgpack.decode(geometry, type=Geometry).stages:
            for name, theirs in stage.parts.items():
                if (view := self._cache.views.get(name)) is None:
                    continue
                for share in shares(
                    self._rank, (ranks, view.part.heads), (len(stage.addresses), theirs.heads)
                ):
                    read = _Read(stage.addresses[share.rank], theirs.group, view.part.group, share.theirs)
                    reads[read][name] = view.tensor.narrow(
                        self._cache.head_dim, share.own.start, len(share.own)
                    )
        return reads
