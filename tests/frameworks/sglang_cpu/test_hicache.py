"""SGLang's HiCache on the real Mooncake Store, in a process whose transfer engine is Towline."""

import pytest
import torch

import towline
from harness import HOST
from mooncake_master import MOONCAKE, running_master
from towline.compat import mooncake


@pytest.fixture
def master(monkeypatch):
    monkeypatch.syspath_prepend(MOONCAKE)
    with running_master() as address:
        yield address


@pytest.fixture
def open_store(master, monkeypatch):
    """With the settings at which SGLang would give its engine to the store."""
    from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStore

    # Then "rdma" needs no NIC, and the engine and the store name the same ones, which are none.
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    shared = mooncake_transfer_engine.init_mooncake_transfer_engine(HOST)
    assert isinstance(shared.engine, mooncake.TransferEngine)
    config = HiCacheStorageConfig(
        tp_rank=0,
        tp_size=1,
        pp_rank=0,
        pp_size=1,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=False,
        enable_storage_metrics=False,
        is_page_first_layout=True,
        model_name="model",
        extra_config={
            "master_server_address": master,
            "local_hostname": HOST,
            "protocol": "rdma",
            "global_segment_size": 32 << 20,
        },
    )
    return lambda: MooncakeStore(config)


def test_the_store_starts_and_keeps_a_page(open_store):
    store = open_store()
    pages = torch.stack([torch.rand(1 << 18), torch.zeros(1 << 18)])
    written, read = pages
    store.register_buffer(pages)

    assert store.set("page", target_location=written.data_ptr(), target_sizes=written.nbytes)
    assert store.get("page", target_location=read.data_ptr(), target_sizes=read.nbytes)
    assert read.any()
    assert torch.equal(read, written)


def test_it_starts_only_as_the_hook_turns_sharing_off(open_store, monkeypatch):
    monkeypatch.delenv("SGLANG_HICACHE_MOONCAKE_REUSE_TE")
    with pytest.raises(towline.Unavailable, match="SGLANG_HICACHE_MOONCAKE_REUSE_TE"):
        open_store()
