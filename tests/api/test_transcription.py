"""The transcription routes, against a scripted service. tests/models/test_whisper.py has the real one."""

import json

import pytest

from ray_omni.pipeline.protocol.transcription import TranscriptDelta, TranscriptSegment, Word
from tests.api.harness import RATE, SPEECH, refusal
from tests.media.files import audio_file

RECORDING = ("named-wrongly.wav", audio_file(SPEECH, RATE, "flac"), "text/plain")
WORDS = [Word(" Eins,", 0.25, 0.5, [1, 2]), Word(" zwei.", 0.5, 1, [3])]
DELTAS = [
    TranscriptDelta(" Eins, zwei. ", [1, 2, 3], "de", [TranscriptSegment(" Eins, zwei.", 0.25, 1, WORDS, -0.5, 0.1)]),
    TranscriptDelta("", []),
    TranscriptDelta("a<b", [4], "en", [TranscriptSegment("a<b", 3661.5, 3662.0004)]),
    TranscriptDelta("\n\nc\n", [5], "en", [TranscriptSegment("\n\nc\n", 3661.5, 3662.0004)]),
]
TEXT = "Eins, zwei. a<b\n\nc"


@pytest.fixture
def create(api, service):
    service.heard = lambda request: DELTAS
    return lambda **options: api.sdk.audio.transcriptions.create(model="scripted", file=RECORDING, **options)


async def test_text_whole_and_streamed(create, service):
    assert (await create(prompt=" Zwei ", language="de")).text == TEXT
    assert await create(response_format="text") == f"{TEXT}\n"
    *deltas, done = [event async for event in await create(stream=True)]
    assert [event.delta for event in deltas] == ["Eins, zwei.", " a<b", "\n\nc"] and done.text == TEXT
    first = service.transcribed[0]
    assert (first.prompt, first.language, first.translate, first.times) == ("Zwei", "de", False, None)


async def test_segments_words_and_the_language(create, service):
    verbose = await create(response_format="verbose_json")
    assert (verbose.duration, verbose.language, verbose.words, verbose.text) == (1, "de", None, TEXT)
    assert [(s.id, s.start, s.text, s.tokens, s.avg_logprob) for s in verbose.segments] == [
        (0, 0.25, " Eins, zwei.", [1, 2, 3], -0.5),
        (1, 3661.5, "a<b\n\nc\n", [], 0),
    ]
    verbose = await create(response_format="verbose_json", language="nl", timestamp_granularities=["word", "segment"])
    assert [(word.word, word.start, word.end) for word in verbose.words] == [("Eins,", 0.25, 0.5), ("zwei.", 0.5, 1)]
    assert verbose.language == "nl" and [request.times for request in service.transcribed] == ["segment", "word"]


async def test_subtitles(create):
    assert await create(response_format="srt") == (
        "1\n00:00:00,250 --> 00:00:01,250\nEins, zwei.\n\n2\n01:01:01,500 --> 01:01:02,500\na<\u2060b c\n\n"
    )
    assert await create(response_format="vtt") == (
        "WEBVTT\n\n00:00:00.250 --> 00:00:01.250\nEins, zwei.\n\n01:01:01.500 --> 01:01:02.500\na&lt;b c\n\n"
    )


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_translation(api, service):
    create = api.sdk.audio.translations.create
    assert (await create(model="scripted", file=RECORDING)).text == "transcribed" and service.transcribed[0].translate
    verbose = await create(model="scripted", file=RECORDING, response_format="verbose_json")
    assert (verbose.language, len(verbose.segments)) == ("english", 1)


async def test_timings_in_each_shape(api, create):
    timed = {"extra_body": {"return_timings": True}}
    *_, done = [event async for event in await create(stream=True, **timed)]
    form = {"response_format": "srt", "return_timings": "true"}
    subtitles = await api.http.post("/v1/audio/transcriptions", data=form, files={"file": RECORDING})
    assert (await create(**timed)).timings == done.timings == json.loads(subtitles.headers["x-timings"])
    assert list(done.timings["stages"]) == ["listener"] and not (await create()).model_extra


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        ({"json": {"file": "a.wav"}}, "file"),
        ({"files": {"file": b"junk"}}, "file"),
        ({"files": {"file": RECORDING}, "data": {"response_format": "diarized_json"}}, "response_format"),
        ({"files": {"file": RECORDING}, "data": {"timestamp_granularities[]": "word"}}, "timestamp_granularities"),
        ({"files": {"file": RECORDING}, "data": {"response_format": "srt", "stream": "true"}}, "stream"),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data"}}, None),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=x"}}, None),
    ],
)
async def test_bad_transcription_requests(api, request_, param):
    assert refusal(await api.http.post("/v1/audio/transcriptions", **request_))["param"] == param
