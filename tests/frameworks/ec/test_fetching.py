"""One rank's fetch, in states that a whole engine reaches only by chance."""

from types import SimpleNamespace

import towline
from harness import wait_for


def test_an_urgent_fetch_does_not_wait_for_a_push_that_has_no_room_at_another_rank():
    import torch

    from towline.integrations.vllm._fetching import Fetching
    from towline.integrations.vllm._messages import Fetch

    output = torch.randn(64, 1024)
    config = SimpleNamespace(timeout=3600, vllm=SimpleNamespace(model_config=output))
    with towline.Node(pool="1MiB") as encoder, towline.Node(pool="1MiB") as a, towline.Node(pool="1MiB") as b:
        # A push that must wait asks the ranks in this order.
        rank, full = sorted([a, b], key=lambda node: node.stats()["incarnation"])
        held = full.keep("other", bytes(1 << 20))
        kept = encoder.keep("cat", output)
        push = encoder.push([a.address, b.address], "key", kept, content="cat", copy=False, timeout=3600)
        encoder.put("cat", kept, copy=False)
        wait_for(lambda: (rank.status("key"), full.status("key")) == ("reserved", "waiting"), "the push")

        fetching = Fetching(rank, Fetch("cat", (64, 1024), "key", encoder.address), config)
        fetching.hurry()
        (item,) = wait_for(lambda: (item := fetching.poll()) is not None and [item], "the pull")
        assert torch.equal(torch.from_dlpack(item), output)
        push.cancel()
        del held
