"""python -m bench.voice: Kokoro beside onnxruntime, and Parakeet hears both.

Exits 1 if any duration or spectrum differs, or if our speech is heard with more word errors. The sentences are
model-written.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import numpy as np
import soxr
import torch

from bench.hearing import RATE, listening, word_errors
from ray_omni import Request
from ray_omni.environment import stay_local
from ray_omni.kernels import load_kernels
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.local import open_pipeline
from ray_omni.models.kokoro.frames import FRAME_SAMPLES, SAMPLE_RATE, heard_frames, heard_sound
from ray_omni.models.kokoro.reference import SPECTRAL_DECIBELS, OnnxKokoro
from ray_omni.models.kokoro.styles import Styles
from ray_omni.models.kokoro.talker import KokoroTalker
from ray_omni.models.kokoro.vocoder import KokoroVocoder
from ray_omni.models.kokoro.weights import MODEL_FILE
from ray_omni.parts.verification import spectral_decibels
from ray_omni.text.sentences import Ending
from tests.support.kokoro import KOKORO, published_voices
from tests.support.parakeet import PARAKEET

_ENGLISH_VOICES = ["af_heart", "am_michael", "bf_emma", "af_bella", "bm_george"]
#: For each other language that is offered: a voice, and what it says.
_OTHERS = {
    "es": (
        "ef_dora",
        "Buenos días, su mesa está lista. ¿Puede repetir la dirección, por favor? El tren sale mañana por la tarde. "
        "Mi hermano trabaja en un hospital pequeño. Hoy hace mucho frío en la ciudad.",
    ),
    "fr": (
        "ff_siwis",
        "Bonjour, votre table est prête. Pouvez-vous répéter votre adresse ? Le train part demain dans la soirée. "
        "Mon frère travaille dans un petit hôpital. Il fait très froid dans la ville.",
    ),
    "it": (
        "if_sara",
        "Buongiorno, il suo tavolo è pronto. Può ripetere la domanda, per favore? Il treno parte domani pomeriggio. "
        "Mio fratello lavora in un piccolo ospedale. Oggi fa molto freddo in piazza.",
    ),
    "pt": (
        "pf_dora",
        "Bom dia, a sua mesa está pronta. Você pode repetir o endereço, por favor? O trem parte amanhã de tarde. "
        "Meu irmão trabalha em um hospital pequeno. Hoje faz muito frio na cidade.",
    ),
}


def _at_listeners_rate(sound: np.ndarray) -> np.ndarray:
    return soxr.resample(sound, SAMPLE_RATE, RATE)


@torch.inference_mode()
def _speak_english(sentences: list[str]) -> tuple[list[np.ndarray], list[np.ndarray], bool]:
    """Each sentence as one utterance, from us and from onnxruntime, and whether all of them agree."""
    checkpoint = Checkpoint(KOKORO)
    styles = Styles(published_voices(), "voices")
    kernels = load_kernels(torch.device("cpu"), torch.float32)
    talker = KokoroTalker(checkpoint, styles, kernels)
    decoder = KokoroVocoder(checkpoint, kernels).decoder
    reference = OnnxKokoro(checkpoint.path(MODEL_FILE))
    tables = styles.load(reference.style_width)

    ours, theirs, levels = [], [], []
    for number, sentence in enumerate(sentences):
        voice = _ENGLISH_VOICES[number % len(_ENGLISH_VOICES)]
        phonemes = talker.phonemes(voice, talker.spoken_form(voice).of(sentence))
        ids = talker.phonemiser.ids(phonemes)
        style = styles.style(tables, voice, len(phonemes))
        expected, durations = reference(ids, style)
        timbre, prosody_style = style.chunk(2, 1)
        prosody = talker.predictor(ids, prosody_style)
        sound = decoder(prosody.phonemes, prosody.pitch, prosody.energy, timbre)

        # Ours is heard as it is served, with its silences cut, and the reference is heard whole. A listener's errors
        # depend on how much silence a clip has, so ours is padded to the same length.
        heard = heard_frames(phonemes, prosody.durations, Ending.SENTENCE)
        padding = (heard.start * FRAME_SAMPLES, len(sound) - heard.stop * FRAME_SAMPLES)
        ours.append(np.pad(heard_sound(sound, heard).numpy(), padding))
        theirs.append(expected.numpy())
        if prosody.durations == durations:
            levels.append(spectral_decibels(expected.numpy(), sound.numpy()))

    print(f"Equal durations: {len(levels)} of {len(sentences)}")
    print(f"Spectrogram over its error: median {np.median(levels):.1f} dB, least {min(levels):.1f} dB")
    return ours, theirs, len(levels) == len(sentences) and min(levels) >= SPECTRAL_DECIBELS


async def _speak_others() -> dict[str, np.ndarray]:
    config = {"model": KOKORO, "stages.talker.voice_dir": str(published_voices())}
    sounds = {}
    async with open_pipeline(config) as pipeline:
        for language, (voice, text) in _OTHERS.items():
            reply = await pipeline.generate(Request(say=text, speak=True, voice=voice))
            assert reply.audio
            sounds[language] = reply.audio.samples
    return sounds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.voice", description=__doc__)
    parser.add_argument("--sentences", type=int, default=100)
    options = parser.parse_args()
    stay_local()
    torch.set_num_threads(os.cpu_count() or 1)
    sentences = Path(__file__).with_name("sentences.txt").read_text().splitlines()[: options.sentences]
    ours, theirs, agrees = _speak_english(sentences)
    others = asyncio.run(_speak_others())

    errors = {}
    with listening(PARAKEET) as hear:
        for name, sounds in ("ray_omni", ours), ("onnxruntime", theirs):
            heard = [hear(_at_listeners_rate(sound), "en") for sound in sounds]
            errors[name] = word_errors(sentences, heard)
            print(f"{name}: {errors[name]:.2f}% word errors")
            for said, found in zip(sentences, heard, strict=True):
                if word_errors([said], [found]):
                    print(f"  {said} -> {found}")
        for language, sound in others.items():
            found = hear(_at_listeners_rate(sound), language)
            print(f"{language}: {word_errors([_OTHERS[language][1]], [found]):.0f}% word errors: {found}")
    sys.exit(not agrees or errors["ray_omni"] > errors["onnxruntime"])


if __name__ == "__main__":
    main()
