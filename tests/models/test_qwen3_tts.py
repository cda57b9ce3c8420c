"""Qwen3-TTS against its makers' package, and against itself in a batch, in pieces and through crashes."""

import asyncio
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from ray_omni import Audio, Message, Sampling
from ray_omni.common.errors import ConfigError, ContextOverflow
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts import reference
from ray_omni.models.qwen3_tts.prompts import TextReader
from ray_omni.models.qwen3_tts.reference import follow
from ray_omni.stages.reader import READING
from ray_omni.verify import verify
from tests.support import equality
from tests.support.chaos import Chaos
from tests.support.equality import NEAR_TIE, WAVEFORM_TOLERANCE, assert_same
from tests.support.hearing import CPU_DEFAULT
from tests.support.qwen3_tts import KINDS, reading, write_qwen3_tts
from tests.support.rig import Rig, family_of
from tests.support.samples import clip

pytestmark = pytest.mark.slow

TEXT = "Hello, the sea."
LONG = "The tide is rising. Boats are leaving the bay.\n\n你好。世界很大！ It is evening, and the gulls are calling."
SPLIT = {"talker": {"prefill": {}}}
SHORT_PASSAGES = {"talker": {"passage_tokens": 12}}


def voice(seed, seconds=1.2):
    """At the model's own rate, since the package has another resampler."""
    return Audio(clip(1.5 * seconds, seed).samples, 24_000)


def unbounded(text, **fields):
    """It may stop by itself."""
    request = reading(text, **fields)
    return replace(request, talker=replace(request.talker, max_tokens=24))


#: Eight of each type. Where a text comes a token at a time, one request outlasts it.
REQUESTS = {
    "custom_voice": [
        reading(TEXT, 12, voice="ada"),
        reading("Hello.", 8, voice="ben", language="English", non_streaming_mode=False),
        reading("你好，世界。", 5, voice="uncle_fu"),
        reading("你好，世界。", 5, voice="uncle_fu", language="Chinese"),
        reading(TEXT, 5, voice="uncle_fu", language="English"),
        reading("Going.\nGone  now", 5, voice="ada", instructions="Whisper the words."),
        unbounded(TEXT, voice="ben"),
        unbounded("Nothing.", voice="ada", language="Chinese"),
    ],
    "voice_design": [
        reading(TEXT, 12, instructions="A low voice."),
        reading("Hello.", 8, instructions="A child.", non_streaming_mode=False),
        *(reading(TEXT, 4, instructions=f"Aged {age}.", language="English") for age in (20, 40, 60, 80)),
        unbounded(TEXT, instructions="Hoarse."),
        unbounded("你好。", instructions="Bright.", language="Chinese"),
    ],
    "base": [
        # The clip is longer than the vocoder's window.
        reading(TEXT, 12, ref_audio=voice(0, 6.1), ref_text="A rise."),
        reading(TEXT, 5, ref_audio=voice(1), ref_text="More tokens than the clip has frames."),
        reading(TEXT, 5, ref_audio=voice(2, 1.03), ref_text="Ah.", non_streaming_mode=True, language="English"),
        reading("Hello.", 8, ref_audio=voice(3), x_vector_only_mode=True),
        reading(TEXT, 5, ref_audio=voice(4), x_vector_only_mode=True, non_streaming_mode=True),
        reading("你好。", 5, ref_audio=voice(5), ref_text="你好", language="Chinese"),
        unbounded(TEXT, ref_audio=voice(6), ref_text="Oh."),
        unbounded(TEXT, ref_audio=voice(7), x_vector_only_mode=True),
    ],
}
FIRST = {kind: requests[0] for kind, requests in REQUESTS.items()}


@pytest.fixture(scope="module")
def alone(qwen3_tts):
    async def one_by_one(kind):
        rig = Rig(qwen3_tts(kind))
        return [await rig.one(request) for request in REQUESTS[kind]]

    return {kind: asyncio.run(one_by_one(kind)) for kind in KINDS}


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """A checkpoint that relies on its makers' defaults, a request with a capital inside a word, and the reply."""
    folder = write_qwen3_tts(tmp_path_factory.mktemp("unusual"), "base", unusual=True)
    request = reading("My iPhone rings.", 8, ref_audio=voice(0), ref_text="An iPhone.")

    async def read():
        return await Rig(folder).one(request)

    return Checkpoint(str(folder)), request, asyncio.run(read())


@pytest.fixture(scope="module")
def by_package(qwen3_tts, alone, unusual):
    """The package along each reply, and along each type's first without the comma in its text.

    It is slow to start, so these join the one run that `verify` makes.
    """
    cases = {"unusual": unusual}
    for kind in KINDS:
        checkpoint, replies = Checkpoint(str(qwen3_tts(kind))), alone[kind]
        cases |= {(kind, n): (checkpoint, request, replies[n]) for n, request in enumerate(REQUESTS[kind])}
        start = replace(replies[0], codes=replies[0].codes[:4])
        dropped = replace(FIRST[kind], say=TEXT.replace(",", ""), talker=replace(FIRST[kind].talker, max_tokens=4))
        cases[kind, "dropped"] = (checkpoint, dropped, start)
    found = {}

    def follow_all(own, *where):
        results = follow([*own, *cases.values()], *where)
        found.update(zip(cases, results[len(own) :], strict=True))
        return results[: len(own)]

    with mock.patch.object(reference, "follow", follow_all), mock.patch.object(reference, "_VERIFIED_FRAMES", 3):
        found["verify"] = list(verify({"model": str(qwen3_tts("base"))}))
    return found


def test_verify_agrees_in_every_part(by_package):
    prompts, parts = ("whole", "pieces", "vector"), ("talker", "predictor", "vocoder")
    expected = [(prompt, part, True) for prompt in prompts for part in parts]
    assert [(found.prompt, found.part, found.agrees) for found in by_package["verify"]] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_codes_and_sound_are_those_of_the_package(kind, alone, by_package):
    for number, reply in enumerate(alone[kind]):
        choices, sound, _ = by_package[kind, number]
        worst = max(choice.shortfall for choice in choices)
        assert worst <= NEAR_TIE, number
        equality.near_ties += [reply] * (worst > 0)
        assert sound.samples.std() > 0.02 and len(sound.samples) == 1920 * len(reply.codes)
        np.testing.assert_allclose(reply.audio.samples, sound.samples, rtol=0, atol=WAVEFORM_TOLERANCE)
    assert len({str(reply.codes[:4]) for reply in alone[kind]}) == (7 if kind == "custom_voice" else 8)
    assert {reply.finish_reason for reply in alone[kind]} == {"stop", "length"}


def test_a_checkpoint_with_missing_keys_and_another_rate_speaks_as_in_the_package(unusual, by_package):
    checkpoint, _, reply = unusual
    choices, sound, _ = by_package["unusual"]
    assert len(TextReader(checkpoint).tokenize("iPho")) == 1
    assert max(choice.shortfall for choice in choices) <= NEAR_TIE
    assert reply.audio.sample_rate == sound.sample_rate == 16_000
    np.testing.assert_allclose(reply.audio.samples, sound.samples, rtol=0, atol=WAVEFORM_TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
def test_one_text_token_less_fails_that_comparison(kind, by_package):
    choices = by_package[kind, "dropped"].choices
    assert max(choice.shortfall for choice in choices) > 100 * NEAR_TIE


@pytest.mark.parametrize("kind", KINDS)
async def test_eight_voices_at_once_are_each_as_alone(qwen3_tts, kind, alone):
    rig = Rig(qwen3_tts(kind))
    for reply, expected in zip(await rig.run(*REQUESTS[kind]), alone[kind], strict=True):
        assert_same(reply, expected)
    assert rig.workers["talker"].report()["steps"] < sum(len(reply.codes) for reply in alone[kind])
    await rig.assert_empty()


async def crash_midway(rig, pool, requests, frames=1):
    calls, before = list(map(rig.begin, requests)), rig.channel.counters["received_audio"]
    if pool in ("talker", "vocoder"):
        await rig.until(lambda: rig.channel.counters["received_audio"] >= before + frames * 1920)
    else:
        rig.held = {pool}
        await rig.until(lambda: rig.workers[pool].report()["leases"] == len(requests))
        await rig.idle(5)
    rig.held = set()
    rig.crash(pool)
    await rig.until(lambda: all(call.done() for call in calls))
    assert rig.failovers[pool]
    await rig.assert_empty()
    return [call.result() for call in calls]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_crash_of_any_stage_changes_nothing(qwen3_tts, kind, alone):
    rig = Rig(qwen3_tts(kind), stages=SPLIT)
    assert list(rig.pools) == ["encoder"] * (kind == "base") + ["talker_prefill", "talker", "vocoder"]
    for pool in rig.pools:
        for reply, expected in zip(await crash_midway(rig, pool, REQUESTS[kind], frames=8), alone[kind], strict=True):
            assert_same(reply, expected)


def passages_of(rig):
    """The frames of each passage, as the talker journals them."""
    found = [[]]

    def note(address, message):
        for item in message.items if getattr(message, "stream", None) == READING else ():
            found.append([]) if isinstance(item, str) else found[-1].append(item)
        return [message]

    rig.tamper = note
    return found


async def test_each_passage_of_a_long_text_is_read_as_if_alone_in_the_same_voice(qwen3_tts):
    rig, sentences = Rig(qwen3_tts("custom_voice"), stages=SHORT_PASSAGES), ["Tides are rising.", "Boats will go."]
    apart = await rig.run(*(reading(text, voice="ben") for text in sentences))
    together = await rig.one(reading(" ".join(sentences), voice="ben"))
    assert together.codes == apart[0].codes + apart[1].codes


async def test_a_designed_voice_is_kept_by_continuing_the_first_passage(qwen3_tts):
    async def second_passage(text):
        rig = Rig(qwen3_tts("voice_design"), stages=SHORT_PASSAGES)
        passages = passages_of(rig)
        await rig.one(reading(text, instructions="Low."))
        return passages[1]

    assert await second_passage("Tides are rising. Boats go.") != await second_passage("Winds are rising. Boats go.")


@pytest.mark.parametrize(("kind", "pool"), [("voice_design", "talker"), ("base", "vocoder")])
async def test_a_crash_late_in_a_long_text_changes_nothing(qwen3_tts, kind, pool):
    """By then the vocoder is given only the end of the frames."""
    request = replace(reading(LONG * 4, temperature=0.9), instructions="Low.")
    request = replace(request, ref_audio=voice(1), ref_text="Ah.") if kind == "base" else request
    request = replace(request, talker=replace(request.talker, max_tokens=230))
    stages = {"talker": SHORT_PASSAGES["talker"] | {"prefill": {}}}
    rig = Rig(qwen3_tts(kind), stages=stages, flow={"seconds_ahead": 2})
    passages = passages_of(rig)
    expected = await rig.one(request)
    assert len(passages) > 2 and len(expected.codes) > 180 > rig.stage("talker").model.vocoder_reach
    (reply,) = await crash_midway(rig, pool, [request], frames=180)
    assert_same(reply, expected)


@pytest.mark.parametrize(("kind", "text_first"), [("custom_voice", True), ("voice_design", False), ("base", False)])
async def test_speech_is_the_same_however_the_text_is_cut_or_timed(qwen3_tts, kind, text_first):
    rig = Rig(qwen3_tts(kind), stages=SHORT_PASSAGES)
    talker = replace(FIRST[kind].talker, temperature=0.9, max_tokens=70, ignore_eos=False)
    request = replace(FIRST[kind], say=LONG, talker=talker, non_streaming_mode=text_first)
    expected = await rig.one(request)

    async def pieces(size, draw):
        for at in range(1, len(LONG), size):
            for _ in range(draw.choice([0, 0, 9])):
                await asyncio.sleep(0)
            yield LONG[at : at + size]

    chaos = Chaos(rig, seed=1)
    calls = [rig.begin(replace(request, say=LONG[0]), pieces(size, random.Random(size))) for size in (1, 7, 1000)]
    await rig.until(lambda: all(call.done() for call in calls), chaos.turn)
    for call in calls:
        assert LONG.startswith(call.result().text)
        assert_same(replace(call.result(), text=""), replace(expected, text=""))


async def test_speech_starts_before_the_text_ends_and_outlives_a_crash(qwen3_tts):
    rig, go_on = Rig(qwen3_tts("custom_voice")), asyncio.Event()

    async def rest():
        await go_on.wait()
        yield "a."

    call = rig.begin(reading("Hello, the se", 20), rest())
    await rig.until(lambda: rig.channel.counters["received_audio"])
    rig.crash("talker")
    await rig.idle()
    assert not call.done()
    go_on.set()
    await rig.until(call.done)
    assert_same(call.result(), await rig.one(reading(TEXT, 20, non_streaming_mode=False)))


async def test_a_clip_is_encoded_once_and_its_prompt_is_cached(qwen3_tts, monkeypatch):
    rig, encoded = Rig(qwen3_tts("base")), []
    encode = rig.stage("encoder")._encode
    monkeypatch.setattr(rig.stage("encoder"), "_encode", lambda samples: encoded.append(1) or encode(samples))
    request = reading("Other words.", 3, ref_audio=voice(0, 4), ref_text="A transcript that is as long as the clip is.")
    await rig.run(request, request, request)
    steps, before = rig.workers["encoder"].report()["steps"], rig.workers["talker"].report()["cached_tokens"]
    reply = await rig.one(replace(request, say=TEXT))
    assert len(encoded) == 1 and rig.workers["encoder"].report()["steps"] == steps
    assert rig.workers["talker"].report()["cached_tokens"] - before >= 32
    assert_same(reply, await Rig(qwen3_tts("base")).one(replace(request, say=TEXT)))


async def test_another_voice_with_the_same_transcript_misses_the_cache(qwen3_tts):
    first, second = (
        reading(TEXT * 3, 3, ref_audio=voice(seed), x_vector_only_mode=True, non_streaming_mode=True) for seed in (0, 1)
    )
    rig = Rig(qwen3_tts("base"))
    await rig.one(first)
    assert_same(await rig.one(second), await Rig(qwen3_tts("base")).one(second))


async def test_a_passage_too_long_for_the_cache_fails_alone(qwen3_tts, alone):
    rig = Rig(qwen3_tts("custom_voice"), stages={"talker": {"kv_cache_tokens": 64}})
    error, reply = await rig.run(reading("word " * 30), FIRST["custom_voice"])
    assert isinstance(error, ContextOverflow)
    assert_same(reply, alone["custom_voice"][0])
    await rig.assert_empty()


async def test_as_a_cascades_voice_it_speaks_from_the_first_words(qwen3_tts):
    rig = Rig(CPU_DEFAULT, stages={"talker": {"model": str(qwen3_tts("custom_voice"))}})
    spoken, thinker = reading(TEXT, 12, voice="ben"), Sampling(temperature=0, max_tokens=12)
    asked = replace(spoken, say=None, messages=[Message("user", "Tell me about the sea.")], thinker=thinker)
    call = rig.begin(asked)
    await rig.until(lambda: rig.channel.counters["received_answer"] >= 3)
    rig.held = {"thinker"}
    await rig.until(lambda: rig.channel.counters["received_audio"])
    assert rig.workers["thinker"].report()["in_flight"] == 1
    rig.held = set()
    await rig.until(call.done)
    read = await rig.one(replace(spoken, say=call.result().text, non_streaming_mode=False))
    assert len(read.codes) == 12 and call.result().codes == read.codes

    silent = await rig.one(replace(asked, thinker=replace(thinker, stop_token_ids=call.result().token_ids[:1])))
    assert (silent.finish_reason, silent.audio) == ("stop", None)
    await rig.assert_empty()


@pytest.mark.parametrize(
    ("kind", "talker", "key"),
    [
        ("base", {}, "voice_dir"),
        ("voice_design", {}, "instructions"),
        ("custom_voice", {"voice_dir": "."}, "voice_dir"),
        ("custom_voice", {"language": "Klingon"}, "language"),
        ("custom_voice", {"voices": ["en_US-john-medium"]}, "voices"),
    ],
)
def test_a_cascade_whose_voice_could_not_speak_is_refused_at_start(qwen3_tts, kind, talker, key):
    with pytest.raises(ConfigError, match=f"^stages.talker.{key}: "):
        family_of(CPU_DEFAULT, stages={"talker": {"model": str(qwen3_tts(kind)), **talker}})
