"""SmolVLM with its trained weights, against transformers."""

import numpy as np
import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from ray_omni import Image, Message, Request, Sampling
from tests.support.rig import Rig, family_of, prompt_of

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ALONE = {"listener": {"model": None}, "talker": {"model": None}}
GREEDY = Sampling(temperature=0, max_tokens=16)


def disc(colour, height=300, width=400):
    rows, columns = np.ogrid[:height, :width]
    inside = (rows - height / 2) ** 2 + (columns - width / 2) ** 2 < (height / 3) ** 2
    return np.where(inside[..., None], colour, 255).astype(np.uint8)


def reference_inputs(pixels, question, **options):
    processor = AutoProcessor.from_pretrained(MODEL)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=[PIL.Image.fromarray(pixels)], return_tensors="pt", images_kwargs=options)


@pytest.mark.extended
async def test_its_tokens_are_those_of_transformers_and_a_later_turn_finds_the_picture_cached():
    rig, pixels, question = Rig(MODEL, stages=ALONE), disc((220, 0, 0)), "What colour is the circle?"
    first = Request([Message("user", [Image(pixels), question])], thinker=GREEDY)
    reply = await rig.one(first)
    inputs = reference_inputs(pixels, question, do_image_splitting=False, size={"longest_edge": 512})
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    assert reply.token_ids == expected.tolist()
    assert "red" in reply.text.lower() and reply.text[0] != " "

    later = await rig.one(Request([*first.messages, reply.message, Message("user", "Is it round?")], thinker=GREEDY))
    assert later.cached_tokens >= reply.prompt_tokens // 16 * 16 > 64
    other = await rig.one(Request([Message("user", [Image(disc((0, 0, 220))), question])], thinker=GREEDY))
    assert "blue" in other.text.lower()


@pytest.mark.parametrize(
    ("tiles", "shape", "options"),
    [(5, (300, 400), {"size": {"longest_edge": 1024}}), (17, (3, 900), {}), (100, (700, 500), {})],
)
def test_a_picture_is_tiled_as_the_processor_does_within_the_bound(tiles, shape, options):
    pixels = disc((0, 150, 0), *shape)
    family = family_of(MODEL, stages=ALONE | {"thinker": {"max_image_tiles": tiles}})
    prompt = prompt_of(family, [Message("user", [Image(pixels), "What is it?"])])
    expected = reference_inputs(pixels, "What is it?", **options)
    assert prompt.token_ids == expected["input_ids"][0].tolist() and 1 < len(prompt.media) <= tiles
    ours = torch.cat([tile.features() for tile in prompt.media])
    torch.testing.assert_close(ours, expected["pixel_values"][0].flatten(1))
