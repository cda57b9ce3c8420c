"""Piper's voices: their kinds of phonemes, and what a recogniser that spells what it hears makes of their reading."""

import json

import jiwer
import numpy as np
import onnx
import pytest
import soxr
import torch
import transformers
from onnx import helper
from piper import PiperConfig, PiperVoice, SynthesisConfig

from ray_omni import BadRequest, Request
from ray_omni.common.errors import ConfigError
from ray_omni.local import open_pipeline
from ray_omni.models.piper.phonemes import Phonemiser
from ray_omni.models.piper.voice_file import VoiceFile
from tests.api.harness import events, refusal, serving
from tests.api.test_speech_stream import connected
from tests.support.rig import Rig, family_of

VOICE = "en_US-ljspeech-medium"
RECOGNISER = "facebook/wav2vec2-base-960h"
HEARD = {
    "The ticket costs $12.50 today.": "the ticket costs twelve dollars and fifty cents today",
    "It opened in 1984 at 9:00.": "it opened in nineteen eighty four at nine o'clock",
    "Due 03/04/2027. Call 555-0142.": "due march fourth twenty twenty seven call five five five zero one four two",
    "Use the <think> tag. The dose is 5 mg.": "use the think tag the dose is five milligrams",
    "Press <Enter> to go on. 2*3 = 6": "press enter to go on two times three equals six",
    "Meet Gen. Brown on Jan. 5 at home.": "meet general brown on january fifth at home",
    "---\ntitle: Legal\n---\n<!-- ask legal first -->\n<script>alert(1)</script>\n\n> [!NOTE]\n> It was ~~easy~~ hard. "
    "Read [the plan][plan].\n\n[plan]: https://example.com/plan": "note it was hard read the plan",
    "Great news 🎉🎉 the sign said 东京 in red.": "great news the sign said in red",
}


def utterances(path, text):
    phonemiser = Phonemiser(VoiceFile(path))
    return phonemiser.utterances(phonemiser.phonemes(text))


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
    (utterance,) = utterances(voice_file(tmp_path, **config), text)
    assert utterance[2:-1:2] == ids


def test_a_voice_whose_phonemes_cannot_be_made_is_refused_at_start(tmp_path):
    with pytest.raises(ConfigError, match=r'^model: mine has phoneme_type "pinyin"'):
        family_of(voice_file(tmp_path, phoneme_type="pinyin")).frontend()
    with pytest.raises(ConfigError, match="espeak-ng does not have the language of mine"):
        Phonemiser(VoiceFile(voice_file(tmp_path, espeak={"voice": "qq"})))


@pytest.mark.slow
async def test_a_recogniser_hears_the_words_that_a_person_would_say():
    replies = await Rig(VOICE).run(*(Request(say=text, speak=True, seed=1) for text in HEARD))
    processor = transformers.Wav2Vec2Processor.from_pretrained(RECOGNISER)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(RECOGNISER)
    for reply, (text, expected) in zip(replies, HEARD.items(), strict=True):
        wave = soxr.resample(reply.audio.samples, reply.audio.sample_rate, 16_000)
        with torch.inference_mode():
            logits = model(**processor(wave, sampling_rate=16_000, return_tensors="pt")).logits
        heard = processor.decode(logits[0].argmax(-1)).lower()
        assert reply.text == text and jiwer.cer(expected, heard) < 0.12, heard


def test_an_arabic_voice_gets_the_phonemes_that_piper_tts_gives_it(tmp_path):
    config = VoiceFile(VOICE).config | {"espeak": {"voice": "ar"}, "language": {"code": "ar_JO"}}
    text = "ذهب الولد إلى المدرسة"
    makers = PiperVoice(session=None, config=PiperConfig.from_dict(config))
    expected = makers.phonemes_to_ids(makers.phonemize(text)[0])
    assert utterances(voice_file(tmp_path, **config), text) == [expected]
    makers.use_tashkeel = False
    assert makers.phonemes_to_ids(makers.phonemize(text)[0]) != expected


def test_a_voice_that_reads_letters_leaves_out_those_that_it_lacks(tmp_path):
    script = VoiceFile(voice_file(tmp_path, phoneme_type="text", language={"code": "uk_UA"})).script
    assert script.left_out("Да, **Wi** 42! Да <!-- x --> Wi") == ["Wi 42", "Wi"]


def with_three_speakers(folder):
    """The default voice with no noise, and a speaker's id that shifts a signal in each half of its graph."""
    voice = VoiceFile(VOICE)
    model = onnx.load(voice.file(".onnx"))
    # In a voice with one speaker, the exporter has given the name `sid` to a tensor of weights.
    for node in model.graph.node:
        for names in node.input, node.output:
            names[:] = ["not_sid" if name == "sid" else name for name in names]
    for tensor in [*model.graph.initializer, *model.graph.value_info]:
        if tensor.name == "sid":
            tensor.name = "not_sid"
    model.graph.input.append(helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, ["batch_size"]))
    model.graph.initializer.append(helper.make_tensor("shifts", onnx.TensorProto.FLOAT, [3, 1, 1], [0, 0.05, 0.1]))
    nodes = [helper.make_node("Gather", ["shifts", "sid"], ["shift"])]
    for node in model.graph.node:
        nodes.append(node)
        if {"enc_p.proj.weight", "dec.conv_pre.weight"} & set(node.input):
            nodes.append(helper.make_node("Add", [f"{node.name}/plain", "shift"], list(node.output)))
            node.output[0] = f"{node.name}/plain"
    assert len(nodes) == len(model.graph.node) + 3
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, folder / "mine.onnx")
    speakers = {"num_speakers": 3, "speaker_id_map": {"ann": 0, "bob": 1, "cy": 2}, "default_speaker_id": 2}
    return voice_file(
        folder, **voice.config | speakers | {"inference": {"noise_scale": 0, "length_scale": 1, "noise_w": 0}}
    )


@pytest.mark.slow
async def test_a_voice_with_several_speakers_uses_its_default_or_the_chosen_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = with_three_speakers(tmp_path)
    rig, makers = Rig(path), PiperVoice.load(path)
    assert rig.info.voices == ("mine", "mine/ann", "mine/bob", "mine/cy")
    chosen = {None: None, "mine/ann": 0, "Mine/Bob": 1}
    replies = await rig.run(*(Request(say="Good day.", speak=True, voice=voice) for voice in chosen))
    ids = makers.phonemes_to_ids(makers.phonemize("Good day.")[0])
    for reply, speaker in zip(replies, chosen.values(), strict=True):
        expected = makers.phoneme_ids_to_audio(ids, SynthesisConfig(speaker_id=speaker))
        np.testing.assert_allclose(reply.audio.samples, expected, atol=1e-4)
    assert len({reply.audio.samples.tobytes() for reply in replies}) == 3


@pytest.mark.slow
async def test_the_caller_is_told_which_words_were_left_out_and_a_text_of_only_those_is_refused():
    async def rest():
        yield "京"

    text, words = "Go to 东京, or Нижний Новгород. <!-- 秘密 -->", ["东京", "Нижний Новгород"]
    async with open_pipeline(VOICE) as pipeline, serving(pipeline) as api:

        async def speak(text, **fields):
            return await api.http.post("/v1/audio/speech", json={"input": text, **fields})

        assert (await pipeline.generate(Request(say=text, speak=True))).left_out == words
        assert (await pipeline.generate(Request(say="Go to 东", speak=True), rest())).left_out == ["东京"]
        for streams in False, True:
            assert json.loads((await speak(text, stream=streams)).headers["x-left-out"]) == words
        assert events(await speak(text, stream_format="sse"))[-1]["left_out"] == words
        many = await speak("Go " + ", ".join(chr(0x20000 + n) * 100 for n in range(50)))
        assert len(many.headers["x-left-out"]) < 3000 and json.loads(many.headers["x-left-out"])[-1] == "..."
        assert "x-left-out" not in (await speak("Go 🎉")).headers and (await speak("...")).is_success
        async with connected(api, stream_audio=True) as socket:
            await socket.type(text, 3)
            assert (await socket.finish())[0][-2]["left_out"] == words

        error = refusal(await speak("**你好**，世界。"))
        assert error["param"] == "input" and "cannot read '你好'" in error["message"]
        assert "nothing is left to read" in refusal(await speak("<!-- a draft -->\n~~Gone.~~"))["message"]
        with pytest.raises(BadRequest, match="cannot read '东京'"):
            await pipeline.generate(Request(say="东", speak=True), rest())
