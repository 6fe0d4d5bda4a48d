"""However a task stops waiting in mid-transfer, its buffer is free when the task has ended."""

import asyncio
import contextlib
import gc
import threading

import pytest

import endless
import towline
from endless import ROUTES, Endless
from support import PATIENCE, wait_for_stats


@pytest.fixture
def route():
    return "tcp"


@pytest.fixture
def flying(make_node, route):
    """A read whose bytes are arriving, and its destination."""
    source, reader, out = make_node(**ROUTES[route]), make_node(**ROUTES[route]), Endless()
    endless.offer(source)
    op = reader.get_async(source.address, "endless", out=out.array, timeout=10 * PATIENCE)
    out.await_bytes()
    yield op, out
    assert op.done()
    wait_for_stats(source, leases=0)


async def wait(op):
    return await op


async def by_wait_for(op):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(op, 0.01)


async def by_cancel(op):
    task = asyncio.ensure_future(wait(op))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])


async def before_the_first_step(op):
    task = asyncio.ensure_future(op)
    task.cancel()
    await asyncio.wait([task])


async def by_gather(op):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.gather(asyncio.sleep(PATIENCE), op), 0.01)


async def by_the_other_of_two(op):
    first, second = asyncio.ensure_future(op), asyncio.ensure_future(wait(op))
    await asyncio.sleep(0)
    first.cancel()
    with pytest.raises(towline.Cancelled):
        await second


@pytest.mark.parametrize(
    ("give_up", "route"),
    [
        *((by_wait_for, route) for route in ROUTES),
        (by_cancel, "shm"),
        (before_the_first_step, "ring"),
        (by_gather, "tcp"),
        (by_the_other_of_two, "shm"),
    ],
)
def test_no_byte_lands_after_a_task_has_given_up(flying, give_up):
    op, out = flying

    async def main():
        await give_up(op)
        return out.is_left_alone()

    assert asyncio.run(main())
    with pytest.raises(towline.Cancelled):
        op.result(0)


def test_no_byte_lands_after_run_has_cancelled_the_tasks_that_are_left(flying):
    op, out = flying

    async def main():
        task = asyncio.ensure_future(wait(op))
        await asyncio.sleep(0)
        return task

    assert asyncio.run(main()).cancelled()
    assert out.is_left_alone()


def test_a_shield_keeps_the_read_going(flying):
    op, out = flying

    async def main():
        await by_wait_for(asyncio.shield(op))
        out.await_bytes()
        return op.done()

    assert not asyncio.run(main())


@pytest.mark.filterwarnings("error")
def test_a_loop_that_closes_first_ends_nothing_and_another_can_wait(flying):
    op, out = flying
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *abandoned_task: None)
        task = loop.create_task(wait(op))
        loop.run_until_complete(asyncio.sleep(0))
    del task
    gc.collect()
    out.await_bytes()

    async def main():
        asyncio.get_running_loop().call_soon(op.cancel)
        await op

    with pytest.raises(towline.Cancelled):
        asyncio.run(main())
    assert out.is_left_alone()


def test_loops_on_two_threads_await_one_read(source, reader):
    op, results = reader.get_async(source.address, "key"), []
    waiting = threading.Semaphore(0)

    async def main():
        asyncio.get_running_loop().call_soon(waiting.release)
        results.append(await op)

    threads = [threading.Thread(target=asyncio.run, args=(main(),)) for _ in range(2)]
    for thread in threads:
        thread.start()
        waiting.acquire()
    source.put("key", [1, 2])
    for thread in threads:
        thread.join()
    assert results == [[1, 2]] * 2
