"""`ray-omni verify` passes what is right, and finds the stage in which a fault is planted.

bench/tests/test_gpu_check.py runs the command on Qwen3-Omni.
"""

import pytest
import torch

from ray_omni import cli
from ray_omni.kernels import Kernels
from ray_omni.models.qwen2_5_omni.dit import Dit
from ray_omni.models.shared.qwen3_codec.code2wav import Code2Wav
from ray_omni.models.shared.qwen_omni.verification import QwenVerification
from ray_omni.stages.streams import SPEECH_TEXT
from ray_omni.stages.talker import TalkerStage
from ray_omni.verify import verify
from tests.support.hearing import CPU_DEFAULT

pytestmark = pytest.mark.slow


def test_qwen25_agrees_in_bfloat16_by_its_logits(qwen25, monkeypatch):
    # One second is still more than one of the vocoder's windows.
    monkeypatch.setattr("ray_omni.models.shared.qwen_omni.verification._SPEECH_SECONDS", 1)
    findings = list(verify({"model": str(qwen25), "dtype": "bfloat16"}))
    assert len(findings) == 15 and all(found.agrees for found in findings)
    assert all("logit error" in found.detail for found in findings if found.part != "vocoder")


def test_a_chat_model_agrees():
    assert [(found.part, found.agrees) for found in verify({"model": CPU_DEFAULT})] == [("thinker", True)] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dropped_word_and_a_wrong_vocoder_are_found(qwen3, monkeypatch, dtype):
    feed, decode = TalkerStage.feed, Code2Wav.decode

    def drop_third_word(stage, chunk):
        if chunk.stream == SPEECH_TEXT:
            chunk.items = [item for at, item in enumerate(chunk.items, chunk.offset) if at != 2]
            chunk.offset, chunk.total = chunk.offset - (chunk.offset > 2), chunk.total and chunk.total - 1
        feed(stage, chunk)

    monkeypatch.setattr(TalkerStage, "feed", drop_third_word)
    monkeypatch.setattr(Code2Wav, "decode", lambda *args: [(0.7 * sound, state) for sound, state in decode(*args)])
    findings = verify({"model": str(qwen3), "dtype": dtype})
    first = {found.part: found for found in (next(findings) for _ in range(4))}
    assert [first[part].agrees for part in ("thinker", "talker", "vocoder")] == [True, False, False], first


def test_a_device_that_is_not_here_is_named(qwen3):
    with pytest.raises(SystemExit, match="--device"):
        cli.main(["verify", str(qwen3), "--device", "cuda:99"])


@pytest.mark.parametrize("error", [1e-3, 0.1])
def test_tf32_is_kept_only_if_it_leaves_the_spectrogram_alone(qwen25, monkeypatch, error):
    """A CPU has no TF32, so noise stands for its rounding."""
    solve = Dit.solve

    def rounded(*args):
        (mel,) = solve(*args)
        return (mel + error * mel.std() * torch.randn_like(mel) * torch.backends.cuda.matmul.allow_tf32,)

    monkeypatch.setattr(Dit, "solve", rounded)
    monkeypatch.setattr(Kernels, "has_tf32", True)
    monkeypatch.setattr(QwenVerification, "requests", lambda self: {})
    monkeypatch.setattr(QwenVerification, "follow", lambda *args: [])
    findings = [(found.part, found.agrees, "TF32" in found.detail) for found in verify({"model": str(qwen25)})]
    assert findings == ([] if error < 0.01 else [("vocoder", False, True)])
    assert not torch.backends.cuda.matmul.allow_tf32
