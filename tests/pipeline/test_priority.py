"""Calls come first, bulk work still finishes, and a request that waits for its caller holds nothing."""

import asyncio
import contextvars
from dataclasses import replace

import numpy as np
import pytest

from ray_omni import Audio, Overloaded, Request, TimedOut
from ray_omni.common.budget import Budget
from ray_omni.pipeline.control.priority import in_call, priority_of
from ray_omni.pipeline.protocol.events import collect
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.pipeline.worker import bulk_gate, stage
from ray_omni.text.chat import grammar_trial
from tests.support import speech
from tests.support.buzzer.voice import read_back
from tests.support.equality import assert_equal
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import Rig
from tests.support.samples import endless, greedy

LONG_TEXT = "A long reading. " * 100


def begin_in_call(rig, events):
    context = contextvars.copy_context()
    context.run(in_call.set, True)
    return asyncio.create_task(collect(events), context=context)


def sound(seconds):
    return Audio(np.zeros(1000 * seconds, np.float32), 1000)


async def pieces(queue):
    while (piece := await queue.get()) is not None:
        yield piece


@pytest.fixture
def patient(monkeypatch):
    """Bulk work gets no slice, however slow the machine."""
    monkeypatch.setattr(bulk_gate, "_WAIT_S", 600)


@pytest.fixture
def parks_at_once(monkeypatch):
    monkeypatch.setattr(stage, "IDLE_S", -600)


def test_long_inputs_and_batches_are_bulk_but_never_in_a_call():
    assert priority_of([sound(5)], "Hello.", other_files=2) == priority_of(["x" * 9000]) == "normal"
    assert priority_of([sound(60)]) == priority_of([], LONG_TEXT) == priority_of([sound(5)], other_files=8) == "bulk"
    context = contextvars.copy_context()
    context.run(in_call.set, True)
    assert context.run(priority_of, [sound(60)]) == "call"


async def test_a_long_reading_waits_for_a_call_in_the_same_stage_and_then_finishes(toy_models, patient):
    rig = Rig(toy_models["buzzer"])
    rig.stage("talker").shares_cores = False
    reading = rig.begin(Request(say=LONG_TEXT, speak=True))
    await rig.until(lambda: rig.stage("talker").counters["sent_audio"])
    (bulk,) = rig.stage("talker").tasks.values()
    call = begin_in_call(rig, rig.stream(Request(say="A short answer to a caller.", speak=True)))
    await rig.until(lambda: len(rig.stage("talker").tasks) == 2)
    before = bulk.sent["audio"]
    await rig.until(lambda: len(rig.stage("talker").tasks) == 1)
    assert bulk.sent["audio"] == before
    await rig.until(lambda: reading.done() and call.done())
    assert read_back(reading.result().audio) == LONG_TEXT


@pytest.mark.slow
@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
@pytest.mark.parametrize("shares_cores", [True, False], ids=["on a CPU", "on a GPU"])
async def test_a_file_waits_for_a_call_in_another_stage_only_on_a_cpu(toy_models, patient, monkeypatch, shares_cores):
    monkeypatch.setattr("ray_omni.pipeline.control.right_of_way._NOTICE_S", 600)
    rig = Rig(
        CPU_DEFAULT, stages={"listener": {"model": toy_models["ticker"]}, "talker": {"model": toy_models["buzzer"]}}
    )
    listener = rig.stage("listener")
    listener.shares_cores = shares_cores
    rig.held.add("talker")
    file = asyncio.create_task(rig.transcribe(speech.one_after_another(speech.read_aloud(), 1).audio))
    await rig.until(lambda: listener.counters["steps"])
    call = begin_in_call(rig, rig.stream(Request(say="Hello.", speak=True)))
    await rig.idle(10)
    before = listener.counters["steps"]
    await rig.idle(10)
    assert (listener.counters["steps"] == before) == shares_cores and not file.done()
    call.cancel()
    file.cancel()
    rig.held.clear()
    await rig.assert_empty()


def test_bulk_work_gets_a_ninth_of_the_time_if_calls_never_let_up(monkeypatch):
    gate = bulk_gate.BulkGate()
    was_open = []
    for tick in range(2250):
        monkeypatch.setattr(bulk_gate, "time", type("Clock", (), {"monotonic": lambda tick=tick: tick / 100}))
        was_open.append(gate.is_open(has_urgent_call=True))
    assert not any(was_open[:200]) and np.mean(was_open) == pytest.approx(1 / 9, abs=0.01)
    assert gate.is_open(has_urgent_call=False)


async def test_a_full_ingress_still_answers_a_call(qwen3):
    rig = Rig(qwen3, flow={"max_requests": 1})
    holder = rig.begin(endless(frames=0))
    await rig.until(lambda: rig.in_flight)
    assert isinstance((await rig.run(greedy()))[0], Overloaded)
    call = begin_in_call(rig, rig.stream(greedy()))
    await rig.until(call.done)
    assert call.result().token_ids
    holder.cancel()
    await rig.assert_empty()


async def test_a_budget_lets_a_small_share_pass_and_loses_nothing_to_a_cancel():
    budget = Budget(lambda: 10)
    await budget.take(6)
    large, cancelled = (asyncio.create_task(budget.take(5)) for _ in range(2))
    await asyncio.sleep(0)
    await budget.take(4)
    budget.give_back(10)
    cancelled.cancel()  # It has been given its share, and has not yet learned of that.
    await asyncio.wait([large, cancelled])
    assert (budget.used, budget.waiting) == (5, 0)


async def test_a_quiet_stream_holds_no_place_and_goes_on_as_if_it_had(qwen3_tts, monkeypatch):
    rig = Rig(qwen3_tts("custom_voice"), flow={"max_requests": 1})
    request = replace(greedy(), messages=(), say="One two three four five. ", return_codes=True)
    texts = ["Six seven eight ", "nine ten."]
    queue = asyncio.Queue()
    for text in *texts, None:
        queue.put_nowait(text)
    undisturbed = rig.begin(request, pieces(queue))
    await rig.until(undisturbed.done)

    monkeypatch.setattr(stage, "IDLE_S", -600)
    quiet = rig.begin(request, pieces(queue))
    await rig.idle(100)
    await rig.until(lambda: rig.admission.status()["parked"])
    await rig.assert_empty()
    assert (await rig.one(Request(say="Another.", speak=True, talker=request.talker))).audio
    for text in *texts, None:
        queue.put_nowait(text)
        await rig.idle(60)
    await rig.until(quiet.done)
    assert quiet.result().codes == undisturbed.result().codes and quiet.result().timings["attempts"] == 1
    np.testing.assert_allclose(quiet.result().audio.samples, undisturbed.result().audio.samples, atol=1e-4)
    await rig.assert_empty()


async def test_an_unread_answer_holds_no_place_and_loses_nothing(qwen3, monkeypatch):
    rig = Rig(qwen3, flow={"tokens_ahead": 8, "seconds_ahead": 0.5})
    request = endless(tokens=40, frames=40)
    expected = await rig.one(request)
    monkeypatch.setattr(stage, "IDLE_S", -600)
    may_read = asyncio.Event()

    async def late_reader():
        async for event in rig.stream(request):
            yield event
            await may_read.wait()

    reply = asyncio.create_task(collect(late_reader()))
    await rig.until(lambda: rig.admission.status()["parked"])
    await rig.assert_empty()
    may_read.set()
    await rig.until(reply.done)
    assert_equal(qwen3, request, reply.result(), expected)


async def test_a_request_is_not_parked_while_its_text_is_on_the_way_to_a_stage(toy_models, parks_at_once):
    rig, withheld = Rig(toy_models["buzzer"]), []
    rig.tamper = lambda address, message: withheld.append(message) or [] if isinstance(message, Chunk) else [message]
    reading = rig.begin(Request(say="Hello.", speak=True), pieces(asyncio.Queue()))
    await rig.idle()
    assert withheld and rig.stage("talker").tasks
    rig.tamper = lambda address, message: [message]
    rig.deliver("talker", withheld)
    await rig.until(lambda: rig.admission.status()["parked"])
    assert rig.stage("talker").counters["sent_audio"] == 80 * len("Hello.")
    reading.cancel()


async def test_a_parked_request_times_out(toy_models, parks_at_once):
    rig = Rig(toy_models["buzzer"], flow={"stall_timeout_s": 0.5})
    reading = rig.begin(Request(say="Hello.", speak=True), pieces(asyncio.Queue()))
    await rig.until(reading.done)
    with pytest.raises(TimedOut, match="for more text"):
        reading.result()
    assert not rig.admission.status()["parked"]


async def test_a_costly_schema_is_compiled_only_while_someone_waits_for_it():
    grammars = [f'start: %json {{"type": "array", "minItems": {10**9 + n}}}' for n in range(8)]
    waiters = [asyncio.create_task(grammar_trial.find_fault(grammar)) for grammar in (*grammars, grammars[0])]
    await asyncio.sleep(0)
    trials = [grammar_trial._trials[grammar] for grammar in grammars]
    while not trials[0]._child:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    waiters.pop().cancel()
    await asyncio.sleep(0)
    assert not trials[0]._is_abandoned
    # The queued ones go first, or a thread that a kill has freed could start one before it is given up.
    for waiter in reversed(waiters):
        waiter.cancel()
    await asyncio.wait([asyncio.wrap_future(trial.verdict) for trial in trials])
    assert trials[0]._child.returncode == -9 and trials[-1]._child is None
    assert not set(grammars) & grammar_trial._trials.keys()
