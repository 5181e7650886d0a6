import asyncio
import threading

import pytest

from vllm_supervisor.waiting import first_of, in_thread, within


async def test_a_stuck_call_holds_up_neither_its_caller_nor_later_calls():
    stuck = threading.Event()
    assert (
        await asyncio.gather(*(within(0.01, in_thread(stuck.wait)) for _ in range(40)))
        == [None] * 40
    )
    assert await in_thread(lambda: 7) == 7
    stuck.set()


async def test_the_first_result_or_error_cancels_the_rest():
    cancelled = asyncio.Event()

    async def slow():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(ZeroDivisionError):
        await first_of(slow(), in_thread(lambda: 1 / 0))
    assert await within(5, cancelled.wait())
