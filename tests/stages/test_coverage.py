"""The check that words cover the speech, with a listener whose faults are scripted."""

import numpy as np
import pytest

from ray_omni.pipeline.protocol.transcription import TranscriptDelta, TranscriptSegment, Word, join
from ray_omni.stages.coverage import Clip, Draft, Surroundings, transcribe_all_speech

RATE = 1000
FRAME_S = 0.02
START_S = 100
#: Each word lasts 0.5 s from its time.
SAID = {0.2: "one", 0.7: "two", 1.6: "three", 2.1: "four", 3.0: "five", 4.0: "six"}


def recording(said=SAID, seconds=5, **known):
    scores = np.zeros(round(seconds / FRAME_S))
    for start in said:
        scores[round(start / FRAME_S) : round((start + 0.5) / FRAME_S)] = 1
    return Clip(np.ones(seconds * RATE, np.float32), RATE, START_S, scores, FRAME_S, **known)


def words_in(clip, said=SAID):
    words = [Word(f" {text}", START_S + start, START_S + start + 0.5, []) for start, text in said.items()]
    return [word for word in words if clip.start_s <= word.start < clip.start_s + clip.seconds]


def transcribe(clip, listener):
    """The text, and the clips that the listener was given."""
    given = []

    def steps(piece):
        given.append(piece)
        yield
        words = listener(piece)
        text = "".join(word.text for word in words)
        return Draft(TranscriptDelta(text, [], "en", [TranscriptSegment(text, 0, 0, words)]))

    running = transcribe_all_speech(clip, steps)
    while True:
        try:
            next(running)
        except StopIteration as stop:
            return join(stop.value).text.strip(), given


def test_a_whole_transcript_costs_one_pass():
    text, given = transcribe(recording(), words_in)
    assert text == "one two three four five six"
    assert len(given) == 1


def stretching(words):
    """The first word alone, with the times that an aligner gives it when the rest is missing."""
    return [Word(words[0].text, words[0].start, words[-1].end, [])]


@pytest.mark.parametrize(
    "fault",
    [lambda words: words[:2], lambda words: words[-2:], lambda words: words[:1] + words[-1:], lambda _: [], stretching],
    ids=["stops early", "starts late", "skips the middle", "writes nothing", "stretches a word"],
)
def test_lost_words_come_back_once_each_and_in_order(fault):
    def listener(clip):
        words = words_in(clip)
        return fault(words) if len(words) > 2 else words

    assert transcribe(recording(), listener)[0] == "one two three four five six"


def test_speech_that_repeats_the_prompt_is_transcribed_without_the_prompt():
    said = {0.2: "sorry"}
    clip = recording(said, seconds=1, prompt="sorry")
    assert transcribe(clip, lambda piece: [] if piece.prompt else words_in(piece, said))[0] == "sorry"


def test_a_voice_that_has_no_words_is_tried_a_bounded_number_of_times_and_keeps_the_first_transcript():
    hummed = {0.5 * number: "mm" for number in range(50)}
    clip = recording(hummed, seconds=25)
    text, given = transcribe(clip, lambda piece: words_in(piece, {0.0: "la"}))
    assert text == "la"
    assert 1 < sum(piece.seconds for piece in given) / clip.seconds <= 5.01


def test_the_halves_of_a_clip_with_no_pause_hear_across_their_cut():
    """Without that, each half can finish the word at the cut, and it comes twice."""
    said = {0.5 * number: f"w{number}" for number in range(10)}
    clip = recording(said, surroundings=Surroundings(reach=RATE))
    text, given = transcribe(clip, lambda piece: words_in(piece, said)[: 7 if piece.seconds == 5 else None])
    assert text == " ".join(said.values())
    sides = [(len(piece.surroundings.before), len(piece.surroundings.after)) for piece in given]
    assert sides == [(0, 0), (0, RATE), (RATE, 0)]
