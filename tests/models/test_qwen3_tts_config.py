"""What Qwen3-TTS takes from a checkpoint's config files. test_qwen3_tts.py compares the speech with the package's."""

import ast
import json
import shutil
from dataclasses import replace

import pytest

from ray_omni.common.errors import ConfigError
from ray_omni.models.qwen3_tts import config, reference
from tests.support.qwen3_tts import reading, write_configs
from tests.support.rig import Rig, family_of


def makers_defaults(class_name):
    """The defaults of a config class's constructor, from the source, since this transformers cannot import it."""
    for path in reference._installed().glob("qwen_tts/core/*/configuration_*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name == class_name:
                (constructor,) = (member for member in node.body if getattr(member, "name", "") == "__init__")
                names = [argument.arg for argument in constructor.args.args[1:]]
                return dict(zip(names, map(ast.literal_eval, constructor.args.defaults), strict=True))
    raise LookupError(class_name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "class_name"),
    [
        (config.MODEL_DEFAULTS, "Qwen3TTSConfig"),
        (config.TALKER_DEFAULTS, "Qwen3TTSTalkerConfig"),
        (config.PREDICTOR_DEFAULTS, "Qwen3TTSTalkerCodePredictorConfig"),
        (config.SPEAKER_ENCODER_DEFAULTS, "Qwen3TTSSpeakerEncoderConfig"),
        (config.CODEC_DEFAULTS, "Qwen3TTSTokenizerV2Config"),
        (config.DECODER_DEFAULTS, "Qwen3TTSTokenizerV2DecoderConfig"),
    ],
)
def test_defaults_are_those_of_the_makers_classes(ours, class_name):
    theirs = makers_defaults(class_name)
    assert ours == {key: theirs[key] for key in ours}


def test_a_config_with_only_the_keys_that_have_no_default_is_planned(tmp_path):
    write_configs(tmp_path, "base")
    model = {"model_type": "qwen3_tts", "tokenizer_type": "qwen3_tts_tokenizer_12hz", "tts_model_type": "base"}
    (tmp_path / "config.json").write_text(json.dumps(model | {"talker_config": {"text_vocab_size": 400}}))
    (tmp_path / "speech_tokenizer/config.json").write_text(json.dumps({"decoder_config": {"codebook_dim": 32}}))
    family = family_of(tmp_path)
    assert family.frontend().info.sample_rate == 24_000
    assert all(family.footprint(pool).weights for pool in ("encoder", "talker", "vocoder"))


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("config.json", '"tts_model_type"', '"other"', "tts_model_type"),
        ("config.json", '"text_vocab_size"', '"other"', "text_vocab_size"),
        ("config.json", '"num_code_groups"', '"hidden_act": "gelu", "num_code_groups"', "gelu"),
        ("config.json", '"default"', '"yarn"', "yarn"),
        ("speech_tokenizer/config.json", '"encoder_config"', '"input_sample_rate": 16000, "encoder_config"', "rate"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(tmp_path, file, old, new, named):
    path = write_configs(tmp_path, "base") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"^model: .*{named}"):
        family_of(tmp_path)


@pytest.mark.parametrize(("talker_samples", "predictor_samples"), [(False, False), (False, True), (True, False)])
async def test_do_sample_and_subtalker_dosample_each_switch_their_own_part(
    qwen3_tts, tmp_path, talker_samples, predictor_samples
):
    shutil.copytree(qwen3_tts("custom_voice"), tmp_path, dirs_exist_ok=True)
    switches = {"do_sample": talker_samples, "subtalker_dosample": predictor_samples}
    (tmp_path / "generation_config.json").write_text(json.dumps(switches))
    rig = Rig(tmp_path)

    async def first_frames(**sampling):
        request = reading("Hello.", 1)
        request = replace(request, talker=replace(request.talker, **sampling))
        replies = await rig.run(*(replace(request, seed=seed) for seed in range(4)))
        return {tuple(reply.codes[0]) for reply in replies}

    (greedy,) = await first_frames(temperature=0)
    first_codes = {frame[0] for frame in await first_frames(temperature=None)}
    assert (first_codes != {greedy[0]}) == talker_samples
    assert (await first_frames(temperature=None, top_k=1) != {greedy}) == predictor_samples
    assert len({frame[0] for frame in await first_frames(temperature=2)}) > 1
