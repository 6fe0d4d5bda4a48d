"""A stage whose connector, log and received tensors a test can look into."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
from PIL import Image
from vllm.outputs import CompletionOutput
from vllm_omni.data_entry_keys import MetaStruct, OmniPayloadStruct

from harness import Digest
from logs import Recorder
from omni import TOWLINE
from omni.stage import Stage


class Link(Stage):
    def __init__(self, settings, *, stage_id, role, name=TOWLINE):
        self._log = Recorder("towline")
        super().__init__(name, settings, stage_id=stage_id, role=role)
        self._held = {}

    def call(self, method, *arguments, **keywords):
        return getattr(self._connector, method)(*arguments, **keywords)

    def health(self):
        return self._connector.health()

    def warnings(self):
        return list(self._log.messages)

    def set_grace(self, seconds):
        from towline.integrations.omni import _health

        _health._GRACE_SECONDS = seconds

    def begin_get(self, key, metadata):
        self._get = ThreadPoolExecutor(1).submit(self.get_within, key, 3600, metadata)

    def end_get(self):
        return self._get.result()

    def put_samples(self):
        """Puts each under its name. Gives what must arrive."""
        expected = {}
        for name, (data, arrives) in _samples().items():
            assert self._connector.put(*self._edge(+1), name, data)[0], self.warnings()
            expected[name] = describe(data if arrives is ... else arrives)
        return expected

    def put_in_place(self, key):
        """Changes the tensor after the put, which only a reader of the tensor itself can see."""
        tensor = self._connector.empty((1024, 1024), torch.float32)
        tensor.torch().zero_()
        self._connector.put(*self._edge(+1), key, tensor)
        return Digest.of(tensor.torch().normal_())

    def put_and_change(self, key):
        tensor = torch.randn(1024, 1024)
        digest = Digest.of(tensor)
        self._connector.put(*self._edge(+1), key, tensor)
        tensor.zero_()
        return digest

    def described(self, key):
        return describe(self._connector.get(*self._edge(-1), key)[0])

    def get_within(self, key, seconds, metadata=None):
        deadline = time.monotonic() + seconds
        found = self._connector.get_with_deadline(*self._edge(-1), key, metadata, deadline=deadline)
        return found and describe(found[0])

    def hold(self, key, metadata=None):
        """Gets a tensor and keeps it. Gives its address."""
        self._held[key], _ = self._connector.get(*self._edge(-1), key, metadata)
        return self._tensor(key).data_ptr()

    def held(self, key):
        return Digest.of(self._tensor(key))

    def drop(self, key):
        del self._held[key]

    def _tensor(self, key):
        return getattr(self._held[key], "tensor", self._held[key])  # Mooncake's connector wraps it.

    def _edge(self, step):
        return map(str, sorted((self._id, self._id + step)))


def describe(data):
    if isinstance(data, dict):
        return {name: describe(part) for name, part in data.items()}
    if isinstance(data, list):
        return [describe(part) for part in data]
    if isinstance(data, torch.Tensor):
        flat = data.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        return Digest.of(flat)._replace(shape=tuple(data.shape))
    if isinstance(data, numpy.ndarray | Image.Image):
        return type(data).__name__, str(numpy.asarray(data).dtype), numpy.asarray(data).tolist()
    return type(data).__name__, repr(data)


def _samples():
    """Each payload, and what arrives if that differs."""
    flag = torch.tensor(True)
    return {
        "large": (torch.randn(2691, 3584).bfloat16(), ...),
        "0-d": (torch.tensor(2.5), ...),
        "empty": (torch.empty(0, 7, dtype=torch.int16), ...),
        "strided": (torch.randn(300, 500).t()[3:, ::2], ...),
        "broadcast": (torch.arange(5).expand(3, 5), ...),
        "fp8": (torch.randn(9).to(torch.float8_e4m3fn), ...),
        "with a gradient": (torch.randn(3, requires_grad=True), ...),
        "bytes": (b"\0raw", ...),
        "no bytes": (b"", ...),
        "none": (None, ...),
        "nested": ({"bytes": b"b", 3: [torch.randn(2, 2), {"e": torch.empty(0)}, flag], "text": "é"}, ...),
        "array": ({"audio": numpy.arange(6, dtype="f4").reshape(2, 3).T}, ...),
        "image": (Image.new("RGB", (2, 3), "teal"), ...),
        "output": (CompletionOutput(0, "hi", [1, 2], None, None), ...),
        "struct": (OmniPayloadStruct(meta=MetaStruct(finished=flag)), {"meta": {"finished": flag}}),
    }
