"""The shared store, with torch's own tensors and streams."""

import pytest

import gpu
import towline
from support import PATIENCE, wait_until

pytestmark = gpu.needs_a_real_gpu


def test_publish_takes_the_values_of_its_place_in_the_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch cannot use the GPU")
    from towline.integrations.stores import Namespace, SharedStore

    shapes = {str(number): (256, 1024) for number in range(8)}
    with towline.Node(pool="32MiB", store=True) as server:
        store = SharedStore(server.address, Namespace("model", "", torch.float32), timeout=PATIENCE)
        buffer = torch.empty(256, 1024, device="cuda")
        torch.cuda._sleep(10**9)  # So that the stream is behind this thread.
        assert all(store.publish(name, buffer.fill_(int(name))) for name in shapes)
        wait_until(lambda: not store.stats()["pending"])
        hits = store.load(shapes)
        store.close()
    assert {name: hit.unique().tolist() for name, hit in hits.items()} == {n: [int(n)] for n in shapes}
