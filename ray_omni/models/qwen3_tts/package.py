"""Runs qwen-tts, the makers' package, in an environment of its own: python package.py JOBS RESULTS.

It is a script, since that environment's transformers is too old to import this project.
"""

import sys
import time
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import torch


@cache
def load(folder: str, device: str, dtype: torch.dtype) -> Any:
    # Only its 25 Hz codec uses these, and they need programs or libraries that may not be here.
    unused = ("sox", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi")
    import_module("transformers.modeling_utils")
    sys.modules.update({name: ModuleType(name) for name in unused})
    # This transformers mistakes a checkpoint in a folder for one of Mistral's. It then splits words by Mistral's rule,
    # which cuts "iPhone" in two. A checkpoint that is loaded by its hub id keeps Qwen's own rule.
    tokenizers = import_module("transformers").PreTrainedTokenizerBase
    with mock.patch.object(tokenizers, "_patch_mistral_regex", lambda tokenizer, *_, **__: tokenizer):
        kind = import_module("qwen_tts").Qwen3TTSModel
        model = kind.from_pretrained(folder, dtype=dtype, device_map=device)
    decoder = model.model.speech_tokenizer.model.decoder
    decoder.chunked_decode = partial(decoder.chunked_decode, chunk_size=1 << 30)
    return model


def run(job: dict[str, Any]) -> dict[str, Any]:
    """With `codes`, each of them is forced in turn, and the scores that the package gave are kept."""
    model = load(*job["model"])
    codes = iter(job["codes"])
    scores = []

    def force(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if (code := next(codes, None)) is None:
            return logits
        scores.append(logits[0].float().cpu())
        return torch.full_like(logits, -torch.inf).index_fill_(1, torch.tensor([code], device=logits.device), 0)

    talker = model.model.talker
    extra = {"logits_processor": [force]} if job["codes"] else {}
    torch.set_num_threads(job["threads"])

    def speak(**options: Any) -> Any:
        return type(talker).generate(talker, **options | extra | job["talker"])

    with (
        mock.patch.object(talker, "generate", speak),
        mock.patch.object(talker.code_predictor, "generate", partial(talker.code_predictor.generate, **extra)),
    ):
        started = time.perf_counter()
        sounds, sample_rate = getattr(model, job["method"])(**job["arguments"])
    return {"scores": scores, "sounds": sounds, "sample_rate": sample_rate, "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    torch.save(list(map(run, torch.load(sys.argv[1], weights_only=False))), sys.argv[2])
