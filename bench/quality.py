"""python -m bench.quality: what the approximations cost, which are quantised weights and Qwen2.5-Omni's DiT window."""

import argparse
import asyncio
import pydoc_data.topics
import tempfile
from pathlib import Path

import gguf
import torch
import transformers

from ray_omni.cli.options import DEFAULT_MODEL
from ray_omni.engines.torch.batch import counted, paged_batch
from ray_omni.engines.torch.blocks import blocks_for
from ray_omni.engines.torch.decoder import cache_shape
from ray_omni.engines.torch.text_model import TextModel
from ray_omni.parts.verification import decibels
from tests.support.checkpoints import write_qwen25
from tests.support.reference import reference_for
from tests.support.rig import CPU, Rig, family_of
from tests.support.samples import endless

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


def _round_as_q4_0(model: torch.nn.Module) -> None:
    """Only the layers' weights are rounded. llama.cpp also rounds their inputs and the head, so this flatters it."""
    kind = gguf.GGMLQuantizationType.Q4_0
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(layer.weight.numpy(), kind), kind)))


@torch.inference_mode()
def quantization_cost(name: str, count: int) -> None:
    """On passages of the Python language reference, which ships with Python. transformers gives the exact scores."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = (tokenizer(text).input_ids[:LENGTH] for _, text in sorted(pydoc_data.topics.topics.items()))
    passages = torch.tensor([tokens for tokens in texts if len(tokens) == LENGTH][:count])
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def plain_scores() -> torch.Tensor:
        return torch.cat([plain(tokens[None]).logits[0, :-1].log_softmax(-1) for tokens in passages])

    def report(label: str, scores: torch.Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(scores, passages[:, 1:].flatten()).exp()
        same = (exact.argmax(-1) == scores.argmax(-1)).float().mean()
        divergence = (exact.exp() * (exact - scores)).sum(-1).mean()
        print(f"{label}: perplexity {perplexity:.2f}, same next token {same:.1%}, KL divergence {divergence:.4f} nats")

    exact = plain_scores()
    report("float32", exact)
    for quantization in ("int8", "int4"):
        family = family_of(name, stages={"thinker": {"quantization": quantization}})
        model = family.build_stage("thinker", CPU).engine.model
        report(quantization, torch.cat([log_probabilities(model, tokens) for tokens in passages]))
    _round_as_q4_0(plain)
    report("Q4_0", plain_scores())


async def window_cost(model: Path) -> None:
    request = endless("text", 32, 300)
    reference = reference_for(model)
    for back, ahead in [(1, 1), (2, 1), (4, 2)]:
        reply = await Rig(model, stages={"vocoder": {"blocks_back": back, "blocks_ahead": ahead}}).one(request)
        whole = reference.waveform(request, reply.codes)
        print(f"DiT window {back} back, {ahead} ahead: {decibels(whole, reply.audio.samples):.0f} dB from one piece")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--passages", type=int, default=12)
    options = parser.parse_args()
    quantization_cost(options.model, options.passages)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(window_cost(write_qwen25(Path(folder))))
