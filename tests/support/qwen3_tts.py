"""Qwen3-TTS checkpoints with random weights, in the published on-disk format.

python -m tests.support.qwen3_tts FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from ray_omni import Request, Sampling
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.codec import bundle, decoder_modules
from ray_omni.models.qwen3_tts.config import model_config
from ray_omni.models.qwen3_tts.encoder import mimi_modules, speaker_modules
from ray_omni.models.qwen3_tts.talker import talker_modules
from tests.support.checkpoints import ATTENTION, fill, sizes
from tests.support.full_size import DATA

KINDS = ("custom_voice", "voice_design", "base")
STOP_CODE = 2150
#: A role is one token. The others make it matter where a text is cut.
_WORDS = ("user", "assistant", "Ġthe", "ello", "ing", ".Ċ", "ĠĠ", "ä½łå¥½")
_MARKS = {"im_start": "<|im_start|>", "im_end": "<|im_end|>", "tts_pad": "<p>", "tts_bos": "<b>", "tts_eos": "<e>"}


def write_tokenizer(folder, words=_WORDS):
    merges = [(word[:n], word[n]) for word in words for n in range(1, len(word))]
    controls = ["<|endoftext|>", *_MARKS.values()]
    ids = {piece: n for n, piece in enumerate([*sorted(ByteLevel.alphabet()), *map("".join, merges), *controls])}
    added = {ids[token]: {"content": token, "special": True} for token in controls}
    _write(folder / "vocab.json", ids)
    _write(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added})
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    return ids


def write_configs(folder, kind, *, tiny=True):
    """All but the weights. At full size it is the 0.6B model, with the tiny tokenizer."""
    (folder / "speech_tokenizer").mkdir(parents=True, exist_ok=True)
    config, ids = json.loads((DATA / "Qwen3-TTS-12Hz-0.6B-Base.json").read_text()), write_tokenizer(folder)
    talker, codec = config["talker_config"], config.pop("speech_tokenizer")
    config |= {"tts_model_type": kind} | {f"{name}_token_id": ids[token] for name, token in _MARKS.items()}
    if kind == "custom_voice":
        talker["spk_id"] = {"ada": 3000, "ben": 3001, "uncle_fu": 3002}
        talker["spk_is_dialect"] = {"ada": False, "ben": False, "uncle_fu": "sichuan_dialect"}
    if tiny:
        # The predictor is narrower than the talker, as at 1.7B, in all but the one that clones.
        layers, narrow = ATTENTION | {"head_dim": 16}, 64 if kind == "base" else 48
        config["tts_model_size"] = "0b6" if kind == "base" else "1b7"
        talker |= layers | sizes(64, 96, 2) | {"text_hidden_size": 80, "text_vocab_size": len(ids)}
        talker["rope_scaling"]["mrope_section"] = [4, 2, 2]
        talker["code_predictor_config"] |= layers | sizes(narrow, 96, 2)
        config["speaker_encoder_config"] = {"enc_dim": 64, "enc_channels": [16] * 4 + [48], "enc_se_channels": 8}
        layers = sizes(32, 64, 2) | {"num_attention_heads": 2, "num_key_value_heads": 2}
        codec["decoder_config"] |= layers | {"head_dim": 32, "latent_dim": 48, "codebook_dim": 32, "decoder_dim": 64}
        quantizer = {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "num_quantizers": 16}
        codec["encoder_config"] |= layers | quantizer | {"num_filters": 4, "upsample_groups": 32}
    _write(folder / "config.json", config)
    _write(folder / "generation_config.json", {"do_sample": True, "temperature": 0.9, "repetition_penalty": 1.05})
    _write(folder / "preprocessor_config.json", {"processor_class": "Qwen3TTSProcessor"})
    _write(folder / "speech_tokenizer/config.json", codec)
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": 24000}
    _write(folder / "speech_tokenizer/preprocessor_config.json", extractor)
    return folder


def make_unusual(folder):
    """Leave out keys that have defaults, and give others values that no published checkpoint has."""
    config = json.loads((folder / "config.json").read_text())
    talker = config["talker_config"]
    for key in ("head_dim", "rope_theta", "rms_norm_eps", "max_position_embeddings", "vocab_size", "text_hidden_size"):
        del talker[key]
    for key in ("head_dim", "rope_theta", "vocab_size"):
        del talker["code_predictor_config"][key]
    talker |= {"use_sliding_window": True, "sliding_window": 12}
    talker["code_predictor_config"] |= {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    # The new word has as many merges as the one that it replaces, so the control tokens keep their ids.
    ids = write_tokenizer(folder, [word.replace("ello", "iPho") for word in _WORDS])
    # transformers changes how words are split only for a vocabulary of a real size.
    _write(folder / "vocab.json", ids | {f"unused{n}": n for n in range(len(ids), 100_100)})
    _write(folder / "config.json", config)

    codec = json.loads((folder / "speech_tokenizer/config.json").read_text())
    del codec["encoder_valid_num_quantizers"]
    _write(folder / "speech_tokenizer/config.json", codec | {"output_sample_rate": 16_000})


def stored_modules(checkpoint):
    """What the checkpoint's two weight files hold: the model, and the codec."""
    config = model_config(checkpoint)
    model = bundle(talker=talker_modules(config))
    if config["tts_model_type"] == "base":
        model.speaker_encoder = speaker_modules(checkpoint)
    return model, bundle(decoder=decoder_modules(checkpoint), encoder=mimi_modules(checkpoint))


@torch.no_grad()
def write_qwen3_tts(folder: Path, kind: str, *, unusual: bool = False) -> Path:
    """Parity shows that the names are right: the makers' package would give a weight that it missed another value."""
    write_configs(folder, kind)
    if unusual:
        make_unusual(folder)
    model, codec = stored_modules(Checkpoint(str(folder)))
    random = torch.Generator()
    fill(model)
    fill(codec)
    model.talker.codec_head.weight[STOP_CODE] *= 3  # So that speech ends by itself, after some tens of frames.
    for layer in model.talker.model.layers:  # With even attention, one token of a prompt would hardly matter.
        layer.self_attn.q_norm.weight *= 2
        layer.self_attn.o_proj.weight *= 4
    for name, tensor in codec.state_dict().items():
        if name.endswith("cluster_usage"):
            tensor.uniform_(0.5, 2, generator=random)
        elif name.endswith("embed_sum"):
            tensor.normal_(0, 0.05, generator=random)
    codec.decoder.decoder[-1].conv.weight.mul_(0.03)  # Neither silent nor clipped.
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    save_file(codec.state_dict(), folder / "speech_tokenizer/model.safetensors", {"format": "pt"})
    return folder


def reading(text, frames=None, *, temperature=0, **fields):
    """Greedy, and with `frames`, of exactly that length."""
    talker = Sampling(temperature=temperature, max_tokens=frames, ignore_eos=bool(frames))
    return Request(say=text, speak=True, talker=talker, seed=1, return_codes=True, **fields)


def _write(path, value):
    path.write_text(json.dumps(value))


if __name__ == "__main__":
    print(*(write_qwen3_tts(Path(sys.argv[1], kind), kind) for kind in KINDS))
