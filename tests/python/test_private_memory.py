"""Neither a forked child nor a user of cached content shares the pool's pages by surprise."""

import signal
import warnings

import numpy as np
import pytest

from support import KIB, MIB, SANITIZED, pattern, pool_mappings, run_script, same, wait_for_stats

VIEWS = {
    "torch()": lambda torch, tensor: tensor.torch(),
    "as_tensor": lambda torch, tensor: torch.as_tensor(tensor),
    "old DLPack": lambda torch, tensor: torch.from_dlpack(tensor.__dlpack__()),
    "from_numpy": lambda torch, tensor: torch.from_numpy(tensor.numpy()),
    "frombuffer": lambda torch, tensor: torch.frombuffer(memoryview(tensor), dtype=torch.uint8),
}


@pytest.mark.parametrize("size", [100, MIB + 100])
@pytest.mark.parametrize("call", ["take", "lookup", "keep", "get"])
def test_a_change_to_cached_content_stays_with_its_tensor(source, reader, torch, call, size):
    item = {"first": pattern(10, 1), "second": pattern(size)}

    def deliver():
        source.push(reader.address, "key", item, content="id").result()
        return reader.take("key")

    source.put("key", item, readers=len(VIEWS))
    obtain = {
        "take": deliver,
        "lookup": lambda: deliver() and reader.lookup("id"),
        "keep": lambda: reader.keep("id", item),
        "get": lambda: reader.get(source.address, "key", content="id"),
    }[call]
    for name, view_of in VIEWS.items():
        reader.clear_cache()
        tensor, earlier = obtain()["second"], reader.lookup("id")["second"].torch()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has no read-only tensors.
            view_of(torch, tensor).zero_()
        assert not tensor.numpy().any(), name
        assert same(earlier, pattern(size)), name
        assert same(deliver()["second"], pattern(size)), name


def test_a_large_view_is_no_copy_and_holds_its_slot(reader):
    before = pool_mappings()
    view = reader.keep("id", pattern(8 * MIB)).torch()
    (mapping,) = set(pool_mappings()) - set(before)
    assert mapping.startswith(f"{view.data_ptr():x}-")
    assert reader.stats()["pool_bytes_used"] == 8 * MIB
    del view
    wait_for_stats(reader, pool_bytes_used=0)
    assert mapping not in pool_mappings()


def test_a_shared_view_is_the_cache_itself(reader):
    first, second = reader.keep("id", pattern(MIB)), reader.lookup("id")
    assert (
        first.torch(shared=True).data_ptr()
        == second.torch(shared=True).data_ptr()
        != first.torch().data_ptr()
    )
    assert same(first.torch(shared=True), pattern(MIB))


def test_views_leave_mappings_to_the_program(reader):
    sent, before = pattern(65 * KIB), len(pool_mappings())
    reader.keep("id", sent)
    views = [reader.lookup("id").numpy() for _ in range(8400)]
    assert len(pool_mappings()) - before <= 8192
    assert same(views[-1], sent)


def test_cached_content_is_sent_as_its_views_show_it(source, make_node):
    reader, tensor = make_node(), source.keep("id", pattern(MIB))
    assert same(tensor, pattern(MIB))
    source.put("key", tensor, copy=False)
    assert same(reader.get(source.address, "key"), pattern(MIB))
    assert reader.stats()["bytes_by_route"] == {"mapped": MIB}
    tensor.torch().zero_()
    source.put("key", tensor, copy=False)
    assert same(reader.get(source.address, "key"), np.zeros(MIB, np.uint8))


@pytest.mark.parametrize("size", [1000, MIB])
@pytest.mark.parametrize("call", ["get", "take", "keep", "empty"])
def test_a_forked_child_has_its_own_values(call, size):
    script = f"""
        import os, numpy as np, towline
        source, node = towline.Node(pool="8MiB"), towline.Node(pool="8MiB")

        def obtain(value):
            sent = np.full({size}, value, np.uint8)
            node.clear_cache()
            if "{call}" == "get":
                source.put("key", [b"", sent[:5], sent])
                return node.get(source.address, "key")[2].numpy()
            if "{call}" == "take":
                source.push(node.address, "key", sent, content="id").result()
                return node.take("key").numpy()
            if "{call}" == "keep":
                return node.keep("id", sent).numpy()
            array = node.empty({size}, "uint8").numpy()
            array[:] = sent
            return array

        first, (wait, go) = obtain(1), os.pipe()
        if os.fork() == 0:
            os.read(wait, 1)
            if os.fork() == 0:
                os._exit(int(first.max()))
            print(os.waitstatus_to_exitcode(os.wait()[1]), first.min(), flush=True)
            if first.flags.writeable:
                first[:] = 0
            os._exit(0)
        del first
        second = obtain(2)
        os.write(go, b".")
        print(os.wait()[1], second.min())
    """
    assert run_script(script).split() == ["1", "1", "0", "2"]


@pytest.mark.skipif(SANITIZED, reason="the sanitizers report the fault")
def test_what_is_too_large_for_a_fork_fails_loudly():
    script = """
        import logging, os, resource, towline
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        logged = []
        logging.getLogger("towline").addFilter(lambda record: logged.append(record.getMessage()))
        node = towline.Node(pool="256MiB", prefault=False)
        large, small = node.empty(200 << 20, "uint8"), node.keep("id", b"small")
        view = large.numpy()
        if os.fork() == 0:
            own = towline.Node(pool="256MiB", prefault=False)
            for use in bytes, memoryview, towline.Tensor.__dlpack__, lambda _: own.put("key", view[:10]):
                try:
                    use(large)
                except (towline.Error, BufferError) as error:
                    print("fork" in str(error), flush=True)
            print(small == b"small", flush=True)
            os._exit(int(view[0]))
        _, status, usage = os.wait3(0)
        print(os.waitstatus_to_exitcode(status), usage.ru_maxrss < 150_000, "SIGSEGV" in logged[0])
    """
    assert run_script(script).split() == ["True"] * 5 + [str(-signal.SIGSEGV), "True", "True"]
