"""Piper's voices: their kinds of phonemes, and what a recogniser that spells what it hears makes of their reading."""

import json

import jiwer
import pytest
import soxr
import torch
import transformers

from ray_omni import Request
from ray_omni.models.piper.phonemes import Phonemiser
from ray_omni.models.piper.voice import Voice
from ray_omni.pipeline.errors import ConfigError
from tests.support.rig import Rig, family_of

RECOGNISER = "facebook/wav2vec2-base-960h"
HEARD = {
    "The ticket costs $12.50 today.": "the ticket costs twelve dollars and fifty cents today",
    "It opened in 1984 at 9:00.": "it opened in nineteen eighty four at nine o'clock",
    "Due 03/04/2027. Call 555-0142.": "due march fourth twenty twenty seven call five five five zero one four two",
    "<think>Let me see.</think>Great news 🎉🎉 the sign said 东京 in red.": "great news the sign said in red",
}


def voice_file(folder, **config):
    table = {letter: [number] for number, letter in enumerate("_^$ даeɪ")} | {"eɪ": [8]}
    (folder / "mine.onnx.json").write_text(json.dumps({"audio": {"sample_rate": 1}, "phoneme_id_map": table, **config}))
    return str(folder / "mine.onnx")


@pytest.mark.parametrize(
    ("config", "text", "ids"),
    [
        ({"phoneme_type": "text"}, "Да!", [4, 5]),
        ({"espeak": {"voice": "en-us"}}, "day", [6, 7]),
        ({"espeak": {"voice": "en-us"}, "phoneme_type": "PhonemeType.ESPEAK"}, "day", [6, 7]),
        ({"espeak": {"voice": "en-us"}, "vowel_clusters": [["e", "ɪ"]]}, "day", [8]),
    ],
)
def test_a_voice_gets_the_kind_of_phonemes_that_it_was_trained_on(tmp_path, config, text, ids):
    (utterance,) = Phonemiser(Voice(voice_file(tmp_path, **config))).utterances(text)
    assert utterance[2:-1:2] == ids


def test_a_voice_whose_phonemes_cannot_be_made_is_refused_at_start(tmp_path):
    with pytest.raises(ConfigError, match=r'^model: mine has phoneme_type "pinyin"'):
        family_of(voice_file(tmp_path, phoneme_type="pinyin")).frontend()
    with pytest.raises(ConfigError, match="espeak-ng does not have the language of mine"):
        Phonemiser(Voice(voice_file(tmp_path, espeak={"voice": "qq"})))


@pytest.mark.slow
async def test_a_recogniser_hears_the_words_that_a_person_would_say():
    replies = await Rig("en_US-ljspeech-medium").run(*(Request(say=text, speak=True, seed=1) for text in HEARD))
    processor = transformers.Wav2Vec2Processor.from_pretrained(RECOGNISER)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(RECOGNISER)
    for reply, (text, expected) in zip(replies, HEARD.items(), strict=True):
        wave = soxr.resample(reply.audio.samples, reply.audio.sample_rate, 16_000)
        with torch.inference_mode():
            logits = model(**processor(wave, sampling_rate=16_000, return_tensors="pt")).logits
        heard = processor.decode(logits[0].argmax(-1)).lower()
        assert reply.text == text and jiwer.cer(expected, heard) < 0.12, heard
