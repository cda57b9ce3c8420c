"""A checkpoint's config files, with the defaults that the makers' config classes give to keys that are left out."""

from typing import Any

from ray_omni.common.errors import ConfigError
from ray_omni.loading.checkpoint import Checkpoint

#: The makers' speaker encoder takes no other rate, and the published codecs take the same.
CLIP_SAMPLE_RATE = 24_000

MODEL_DEFAULTS = {
    "tokenizer_type": None,
    "tts_model_size": None,
    "tts_model_type": None,
    "im_start_token_id": 151644,
    "im_end_token_id": 151645,
    "tts_pad_token_id": 151671,
    "tts_bos_token_id": 151672,
    "tts_eos_token_id": 151673,
}
_LAYER_DEFAULTS = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": None,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "num_code_groups": 32,
}
TALKER_DEFAULTS = _LAYER_DEFAULTS | {
    "vocab_size": 3072,
    "intermediate_size": 2048,
    "num_hidden_layers": 20,
    "num_key_value_heads": 2,
    "text_hidden_size": 2048,
    "codec_pad_id": 4196,
    "codec_bos_id": 4197,
    "codec_eos_token_id": 4198,
    "codec_think_id": 4202,
    "codec_nothink_id": 4203,
    "codec_think_bos_id": 4204,
    "codec_think_eos_id": 4205,
}
PREDICTOR_DEFAULTS = _LAYER_DEFAULTS | {
    "vocab_size": 2048,
    "intermediate_size": 3072,
    "num_hidden_layers": 5,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_window_layers": 28,
    "layer_types": None,
}
SPEAKER_ENCODER_DEFAULTS = {
    "mel_dim": 128,
    "enc_dim": 1024,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
    "sample_rate": 24_000,
}
CODEC_DEFAULTS = {"encoder_valid_num_quantizers": 16, "input_sample_rate": 24_000, "output_sample_rate": 24_000}
#: transformers' config class for Qwen3-Omni's code2wav has the same defaults as the makers' for the other keys.
DECODER_DEFAULTS = {"latent_dim": 1024}


def codec_of(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint(checkpoint.name, checkpoint.revision, "speech_tokenizer/")


def model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read config.json, which describes the talker, its code predictor and the speaker encoder."""
    config = MODEL_DEFAULTS | checkpoint.json("config.json")
    config["speaker_encoder_config"] = _section(config, "speaker_encoder_config", SPEAKER_ENCODER_DEFAULTS)

    talker = _section(config, "talker_config", TALKER_DEFAULTS)
    talker.setdefault("head_dim", talker["hidden_size"] // talker["num_attention_heads"])
    for table in ("spk_id", "spk_is_dialect", "codec_language_id"):
        talker[table] = _section(talker, table, {})
    talker["code_predictor_config"] = _section(talker, "code_predictor_config", PREDICTOR_DEFAULTS)
    config["talker_config"] = talker
    return config


def codec_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read speech_tokenizer/config.json, which describes the codec's encoder and decoder."""
    config = CODEC_DEFAULTS | codec_of(checkpoint).json("config.json")
    config["encoder_config"] = _section(config, "encoder_config", {})
    config["decoder_config"] = _section(config, "decoder_config", DECODER_DEFAULTS)
    return config


def check_config(checkpoint: Checkpoint, key: str) -> None:
    """Refuse a checkpoint that the stages would not compute as the makers' package does. `key` named it."""
    if fault := _find_fault(checkpoint):
        raise ConfigError(f"{key}: {checkpoint.name} {fault}")


def _find_fault(checkpoint: Checkpoint) -> str | None:
    config = model_config(checkpoint)
    if config["tokenizer_type"] != "qwen3_tts_tokenizer_12hz":
        return "is not one of the 12 Hz checkpoints of Qwen3-TTS"
    if config["tts_model_type"] not in ("custom_voice", "voice_design", "base"):
        return "needs a tts_model_type of custom_voice, voice_design or base in its config"

    talker = config["talker_config"]
    codec = codec_config(checkpoint)
    decoder = codec["decoder_config"]
    # The makers' classes have no default for these two keys.
    if "text_vocab_size" not in talker:
        return "has no talker_config.text_vocab_size in its config"
    if "codebook_dim" not in decoder:
        return "has no decoder_config.codebook_dim in its codec's config"

    for layers in (talker, talker["code_predictor_config"], decoder):
        if (activation := layers.get("hidden_act", "silu")) != "silu":
            return f"has the hidden_act {activation}, and only silu is supported"
        scaling = layers.get("rope_scaling") or {}
        if (rope_type := scaling.get("type") or scaling.get("rope_type", "default")) != "default":
            return f"has rope_scaling of the type {rope_type}, which is not supported"

    clip_rates = {codec["input_sample_rate"], config["speaker_encoder_config"]["sample_rate"]}
    if config["tts_model_type"] == "base" and clip_rates != {CLIP_SAMPLE_RATE}:
        return f"encodes clips at another rate than {CLIP_SAMPLE_RATE} Hz, which is not supported"
    return None


def _section(config: dict[str, Any], name: str, defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | (config.get(name) or {})
