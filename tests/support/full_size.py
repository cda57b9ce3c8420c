"""Checkpoints at the published sizes: the tiny ones' tokenizer and processor under a full-size config."""

import json
import shutil
from pathlib import Path

import torch
import transformers

DATA = Path(__file__).parents[1] / "data"


def full_size_folder(name, tiny, destination):
    """It has no weights."""
    shutil.copytree(tiny, destination, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    shutil.copy(DATA / f"{name}.json", destination / "config.json")
    if (destination / "spk_dict.pt").exists():
        voice = {"bos_token": 151870, "cond": torch.randn(1, 192), "ref_mel": torch.randn(1, 400, 80)}
        torch.save({"Chelsie": voice}, destination / "spk_dict.pt")
    return destination


def configs_only(model, root):
    """A folder in place of a model on the hub, or its id if we have no config for it."""
    from tests.support.qwen3_tts import write_configs

    folder = root / Path(model).name
    if "Qwen3-TTS" in folder.name:
        return write_configs(folder, "base" if model.endswith("Base") else "custom_voice", tiny=False)
    if not (DATA / f"{folder.name}.json").exists():
        return model
    folder.mkdir(exist_ok=True)
    shutil.copy(DATA / f"{folder.name}.json", folder / "config.json")
    # The registry refuses a chat model that has no template.
    (folder / "chat_template.jinja").touch()
    return folder


def stored_shapes(folder):
    """The name and shape of each tensor that transformers would write for this config."""
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.from_pretrained(folder)
    is_qwen3 = json.loads((folder / "config.json").read_text())["model_type"] == "qwen3_omni_moe"
    kind = (
        transformers.Qwen3OmniMoeForConditionalGeneration
        if is_qwen3
        else transformers.Qwen2_5OmniForConditionalGeneration
    )
    with torch.device("meta"):
        model = kind(config)
    return {name: tensor.shape for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}
