"""Tiny Qwen omni checkpoints with random weights, in the published on-disk format.

Text has a byte vocabulary. Codec ids, frame rates and windows are the real ones.

    python -m tests.support.checkpoints FOLDER
"""

import json
import sys
import zlib
from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

from ray_omni.models.qwen2_5_omni.system_prompt import TRAINED_PROMPT

TEXT_VOCABULARY = 320
ROLES = ("system", "user", "assistant")
MEDIA_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}
#: Qwen2.5-Omni spells them differently.
OLDER_MEDIA_TOKENS = dict(
    zip(
        MEDIA_TOKENS,
        ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|IMAGE|>", "<|VIDEO|>", "<|vision_bos|>", "<|vision_eos|>"],
        strict=True,
    )
)
SPEECH_TOKENS = ("<tts_pad>", "<tts_bos>", "<tts_eos>", "<Chelsie>", "<Ethan>")
TEMPLATE = """
{%- for message in messages -%}
  {{ '<|im_start|>' + message.role + '\\n' }}
  {%- if message.content is string -%}{{ message.content }}
  {%- else -%}
    {%- for part in message.content -%}{{ part.text if part.type == 'text' else MEDIA[part.type] }}{%- endfor -%}
  {%- endif -%}
  {{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"""
#: Qwen3-Omni's template knows tools, and Qwen2.5-Omni's does not.
_TOOLS = "{%- if tools -%}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{%- endif -%}"
_CALLS = """{%- for call in message.tool_calls or () -%}
  {{ ('' if loop.first else '\\n') + '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
{%- endfor -%}"""
_END_OF_TURN = "{{ '<|im_end|>"
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2}
AUDIO = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "output_dim": 64}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}


def build_tokenizer(media, phrases=()):
    """The Qwen3 talker finds turns by their role's token, so each role merges into one."""
    merges = [(role[:n], role[n]) for role in ROLES for n in range(1, len(role))]
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *media.values(), *SPEECH_TOKENS]
    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges), *controls]
    pieces += [*(f"w{n}" for n in range(len(pieces), TEXT_VOCABULARY - len(phrases))), *phrases]
    ids = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=ids,
        merges=merges,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        unk_token=None,
        extra_special_tokens=media,
    )
    tokenizer.add_tokens(controls, special_tokens=True)
    tokenizer.add_tokens(list(phrases))
    wrapped = {
        kind: media[f"{side}_bos_token"] + media[f"{kind}_token"] + media[f"{side}_eos_token"]
        for kind, side in [("audio", "audio"), ("image", "vision"), ("video", "vision")]
    }
    tokenizer.chat_template = TEMPLATE.replace("MEDIA", repr(wrapped))
    return tokenizer, ids | {name: ids[token] for name, token in media.items()}


def media_ids(ids, suffix):
    places = {f"{kind}_token_{suffix}": ids[f"{kind}_token"] for kind in ("audio", "image", "video")}
    edges = [(side, edge, mark) for side in ("audio", "vision") for edge, mark in [("start", "bos"), ("end", "eos")]]
    return places | {f"{side}_{edge}_token_id": ids[f"{side}_{mark}_token"] for side, edge, mark in edges}


def rotary(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], **more}}


def sizes(width, inner, layers):
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}


def qwen3_config(ids):
    shared = media_ids(ids, "id") | {"position_id_per_seconds": 13}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    layers = ATTENTION | experts | {"head_dim": 16} | rotary(mrope_interleaved=True, interleaved=True)
    controls = {"pad": 2148, "bos": 2149, "eos_token": 2150, "nothink": 2155, "think_bos": 2156, "think_eos": 2157}
    vision = {"depth": 3, "num_position_embeddings": 64, "image_size": 128, "apply_vit_abs_pos_embed": True}
    thinker = {
        "user_token_id": ids["user"],
        "text_config": sizes(64, 64, 4) | layers | {"vocab_size": TEXT_VOCABULARY},
        "audio_config": AUDIO | {"downsample_hidden_size": 8},
        "vision_config": VISION | vision | {"deepstack_visual_indexes": [0, 1]},
    }
    talker = {
        "spatial_merge_size": 2,
        "num_code_groups": 16,
        "thinker_hidden_size": 64,
        "accept_hidden_layer": 3,
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
        "text_config": sizes(32, 64, 2) | layers | {"vocab_size": 3072, "shared_expert_intermediate_size": 32},
        "code_predictor_config": sizes(32, 48, 1)
        | ATTENTION
        | {"head_dim": 16, "vocab_size": 2048, "num_code_groups": 16},
    }
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=shared | thinker,
        talker_config=shared | talker | {f"codec_{name}_id": code for name, code in controls.items()},
        code2wav_config=sizes(32, 48, 2) | {"num_attention_heads": 2, "num_key_value_heads": 2, "decoder_dim": 64},
        **{f"{role}_token_id": ids[role] for role in ROLES},
        **{f"tts_{name}_token_id": ids[f"<tts_{name}>"] for name in ("pad", "bos", "eos")},
        **{f"im_{edge}_token_id": ids[f"<|im_{edge}|>"] for edge in ("start", "end")},
    )


def qwen25_config(ids):
    shared = media_ids(ids, "index")
    thinker = {
        "user_token_id": ids["user"],
        "eos_token_id": ids["<|im_end|>"],
        "pad_token_id": ids["<|endoftext|>"],
        "text_config": sizes(64, 96, 3)
        | ATTENTION
        | rotary()
        | {"vocab_size": TEXT_VOCABULARY, "tie_word_embeddings": False},
        "audio_config": AUDIO,
        "vision_config": VISION | {"depth": 2, "fullatt_block_indexes": [1]},
    }
    marks = {
        f"tts_text_{name}_token_id": ids[f"<tts_{own}>"]
        for name, own in [("start", "bos"), ("end", "eos"), ("pad", "pad")]
    }
    talker = sizes(48, 64, 2) | ATTENTION | rotary() | marks | {"embedding_size": 64, "head_dim": 16}
    dit = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "head_dim": 16, "emb_dim": 16}
    dit |= {"look_ahead_layers": [1], "look_backward_layers": [0, 2], "enc_emb_dim": 16, "enc_dim": 16}
    dit |= {"enc_channels": [8, 8, 8, 8, 24], "enc_attention_channels": 8, "enc_se_channels": 8}
    return transformers.Qwen2_5OmniConfig(
        thinker_config=shared | thinker,
        talker_config=shared | talker,
        token2wav_config={"dit_config": dit, "bigvgan_config": {"upsample_initial_channel": 128}},
    )


def fill(model):
    """With transformers' own initialisation the audio is silent and no row matters, so parity would prove nothing.

    Every layer gets unit gain, and no bias or scale is left at a neutral value.
    """
    for name, parameter in model.named_parameters():
        owner_name, _, leaf = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        parameter.normal_(generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if parameter.ndim == 1:
            parameter.mul_(0.1).add_(1 if leaf == "weight" else 0.5 if leaf in ("gamma", "scale") else 0)
        elif isinstance(owner, nn.ConvTranspose1d):
            parameter.mul_((owner.in_channels * owner.kernel_size[0] / owner.stride[0]) ** -0.5)
        elif isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            # Dozens of residual branches at unit gain would make the vocoder chaotic.
            ends_branch = ".conv2.conv" in name or ".convs2." in name
            parameter.mul_(parameter[0].numel() ** -0.5 * (0.3 if ends_branch else 1))
        elif not isinstance(owner, nn.Embedding):
            parameter.mul_(parameter.shape[-1] ** -0.5)


def set_volume(last_conv, decode):
    """Neither silent nor clipped."""
    outputs = []
    with last_conv.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        decode()
    gain = 0.1 / outputs[0].std()
    last_conv.weight.mul_(gain)
    if last_conv.bias is not None:
        last_conv.bias.sub_(outputs[0].mean()).mul_(gain)


def save(model, tokenizer, ids, folder, processor, patch):
    # A logit of zero never wins, which keeps control tokens other than the end of turn out of greedy answers.
    unspoken = [ids["<|endoftext|>"], ids["<|im_start|>"], *range(ids["audio_token"], ids[SPEECH_TOKENS[-1]] + 1)]
    model.thinker.lm_head.weight[unspoken] = 0
    model.save_pretrained(folder, max_shard_size="3MB")
    tokenizer.save_pretrained(folder)
    sound = {"feature_size": 128, "sampling_rate": 16000, "hop_length": 160, "n_fft": 400, "chunk_length": 300}
    sound |= {"feature_extractor_type": "WhisperFeatureExtractor", "padding_value": 0.0, "return_attention_mask": True}
    sight = {"image_processor_type": "Qwen2VLImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    sight |= {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2}
    sight |= {"min_pixels": 4 * patch**2, "max_pixels": 256 * patch**2}
    (folder / "preprocessor_config.json").write_text(json.dumps({"processor_class": processor} | sound | sight))
    return folder


@torch.no_grad()
def write_qwen3(folder: Path) -> Path:
    tokenizer, ids = build_tokenizer(MEDIA_TOKENS)
    tokenizer.chat_template = _TOOLS + tokenizer.chat_template.replace(_END_OF_TURN, _CALLS + _END_OF_TURN)
    model = transformers.Qwen3OmniMoeForConditionalGeneration(qwen3_config(ids)).eval()
    fill(model)
    codes = torch.randint(2048, (1, 16, 20), generator=torch.Generator().manual_seed(0))
    set_volume(model.code2wav.decoder[-1].conv, lambda: model.code2wav(codes))
    return save(model, tokenizer, ids, folder, "Qwen3OmniMoeProcessor", patch=16)


@torch.no_grad()
def write_qwen25(folder: Path) -> Path:
    # Byte by byte, its system prompt would be most of each test's tokens.
    tokenizer, ids = build_tokenizer(OLDER_MEDIA_TOKENS, [TRAINED_PROMPT])
    model = transformers.Qwen2_5OmniForConditionalGeneration(qwen25_config(ids)).eval()
    fill(model)
    random = torch.Generator().manual_seed(0)
    model.thinker.lm_head.weight[ids[TRAINED_PROMPT]] = 0
    # transformers does not mask the ids that its own DiT cannot take.
    model.talker.codec_head.weight[8193:] = 0
    # Keep the mel inside BigVGAN's input clamp, and make it matter.
    bigvgan = model.token2wav.code2wav_bigvgan_model
    model.token2wav.code2wav_dit_model.proj_out.bias.sub_(3)
    bigvgan.conv_pre.weight.mul_(4)
    set_volume(bigvgan.conv_post, lambda: bigvgan(torch.normal(-3.0, 2.0, (1, 80, 100), generator=random)))
    save(model, tokenizer, ids, folder, "Qwen2_5OmniProcessor", patch=14)
    speakers = {
        name: {
            "bos_token": ids[f"<{name}>"],
            "cond": torch.randn(1, 16, generator=random),
            "ref_mel": torch.randn(1, 40, 80, generator=random),
        }
        for name in ("Chelsie", "Ethan")
    }
    torch.save(speakers, folder / "spk_dict.pt")
    return folder


if __name__ == "__main__":
    print(write_qwen3(Path(sys.argv[1], "qwen3")), write_qwen25(Path(sys.argv[1], "qwen25")))
