import asyncio

from ray_omni.cluster.periodic import repeat


async def test_a_duty_that_fails_is_logged_once_and_goes_on(caplog):
    outcomes, done = [OSError("one"), OSError("two"), None, OSError("three")], asyncio.Event()

    async def duty():
        if not outcomes:
            done.set()
        elif error := outcomes.pop(0):
            raise error

    task = asyncio.create_task(repeat(0, duty))
    await asyncio.wait_for(done.wait(), 10)
    task.cancel()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["one", "three"]
