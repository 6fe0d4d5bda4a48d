"""A program in which the store clients of vLLM and Towline read each other's entries."""

import json
import sys
import types

import torch
from vllm.distributed.ec_transfer.ec_connector.mooncake_store_embedding import data, store_client

from harness import PATIENCE, wait_for
from towline.integrations.stores import Namespace, SharedStore


def exchange(theirs, url, dtype, revision, prefix):
    model = types.SimpleNamespace(model="a/model", revision=revision, dtype=dtype, multimodal_config=None)
    transfer = types.SimpleNamespace(ec_connector_extra_config={"embedding_cache_prefix": prefix})
    names = data.build_embedding_namespace(
        types.SimpleNamespace(model_config=model, ec_transfer_config=transfer)
    )
    ours = SharedStore(url, Namespace("a/model", revision or "", dtype, prefix=prefix), timeout=PATIENCE)
    first, second = torch.randn(2, 81, 576).to(dtype)

    theirs.put_tensor(data.make_embedding_key(names, "from vLLM"), first)
    by_us = ours.load({"from vLLM": (81, 576)})
    ours.publish("from Towline", second)
    wait_for(lambda: not ours.stats()["pending"], "the entry to be published")
    spec = data.TensorSpec((81, 576), str(dtype), second.nbytes)
    by_them = theirs.load_tensors({data.make_embedding_key(names, "from Towline"): spec}, "cpu")
    ours.close()
    return [
        [torch.equal(hit, sent) for hit in hits.values()]
        for hits, sent in ((by_us, first), (by_them, second))
    ]


if __name__ == "__main__":
    client = store_client.create_mooncake_embedding_store_client(read_buffer_bytes=1 << 20)
    cases = (torch.bfloat16, None, ""), (torch.float16, "v1", ""), (torch.float32, "v1", "fleet")
    print(json.dumps([exchange(client, sys.argv[1], *case) for case in cases]), flush=True)
