"""python -m bench.quality: what the two approximations cost, int8 weights and Qwen2.5-Omni's DiT window."""

import asyncio
import pydoc_data.topics
import tempfile
from pathlib import Path

import torch

from ray_omni.cli.options import DEFAULT_MODEL
from ray_omni.engines.torch.batch import counted, paged_batch
from ray_omni.engines.torch.blocks import blocks_for
from ray_omni.engines.torch.decoder import cache_shape
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.parts.verification import decibels
from tests.support.checkpoints import write_qwen25
from tests.support.reference import reference_for
from tests.support.rig import CPU, Rig, family_of
from tests.support.samples import endless

PASSAGES = 12
LENGTH = 256


def log_probabilities(model: TextModel, tokens: torch.Tensor) -> torch.Tensor:
    decoder = model.decoder
    kernels = model.decoder.kernels
    blocks = blocks_for(LENGTH)
    positions = torch.from_numpy(decoder.encode_positions(counted(range(LENGTH))))
    cache = kernels.empty(*cache_shape(decoder, blocks))
    batch = paged_batch([(range(blocks), 0, LENGTH)], CPU)
    states, _ = decoder(kernels.embed(model.embeddings, tokens), positions, cache.unbind(), batch)
    return kernels.linear(states[:-1], model.head).log_softmax(-1)


@torch.inference_mode()
def int8_cost() -> None:
    """On passages of the Python language reference, which ships with Python."""
    scores = {}
    for quantization in (None, "int8"):
        family = family_of(DEFAULT_MODEL, stages={"thinker": {"quantization": quantization}})
        model = family.build_stage("thinker", CPU).engine.model
        texts = (family.thinker.chat.tokenize(text)[:LENGTH] for _, text in sorted(pydoc_data.topics.topics.items()))
        passages = torch.tensor([tokens for tokens in texts if len(tokens) == LENGTH][:PASSAGES])
        scores[quantization] = torch.cat([log_probabilities(model, tokens) for tokens in passages])
        perplexity = torch.nn.functional.nll_loss(scores[quantization], passages[:, 1:].flatten()).exp()
        print(f"{quantization or 'float32'}: perplexity {perplexity:.2f}")
    exact, rough = scores.values()
    print(f"int8 picks the same next token {(exact.argmax(-1) == rough.argmax(-1)).float().mean():.1%} of the time")
    print(f"mean KL divergence {(exact.exp() * (exact - rough)).sum(-1).mean():.4f} nats")


async def window_cost(model: Path) -> None:
    request = endless("text", 32, 300)
    reference = reference_for(model)
    for back, ahead in [(1, 1), (2, 1), (4, 2)]:
        reply = await Rig(model, stages={"vocoder": {"blocks_back": back, "blocks_ahead": ahead}}).one(request)
        whole = reference.waveform(request, reply.codes)
        print(f"DiT window {back} back, {ahead} ahead: {decibels(whole, reply.audio.samples):.0f} dB from one piece")


if __name__ == "__main__":
    int8_cost()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(window_cost(write_qwen25(Path(folder))))
