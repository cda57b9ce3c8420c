"""The planner's figures against the loader, the published counts, and traces of the real modules."""

import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ray_omni.common.errors import ConfigError
from ray_omni.engines.base import EngineSpec
from ray_omni.engines.footprint import GIB, PROCESS_BYTES
from ray_omni.engines.prompt import SLICE_FRAMES
from ray_omni.engines.vllm.memory import memory_arguments
from ray_omni.loading.checkpoint import Checkpoint, without_weights
from ray_omni.parts.family import cache_settings
from ray_omni.parts.stage_spec import StageSpec
from tests.support.full_size import full_size_folder
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import CPU, family_of

QWEN3, SMALL, LARGE = "Qwen3-Omni-30B-A3B-Instruct", "Qwen2.5-Omni-3B", "Qwen2.5-Omni-7B"
GPU = torch.device("cuda")


def assert_weights_are_the_loaders(family):
    """On a CPU, with the types that a GPU would have."""
    read, pretrained = Checkpoint.read, Checkpoint.pretrained_model

    def counted_read(self, name, into):
        loaded.append(into.nbytes)
        read(self, name, into)

    def counted_model(self, *args, **options):
        made = pretrained(self, *args, **options | {"dtype": torch.bfloat16})
        loaded.extend(weight.nbytes for weight in (made[0] if isinstance(made, tuple) else made).parameters())
        raise StopIteration

    for name, pool in family.pools.items():
        if pool.stage.footprint:
            loaded = []
            with mock.patch.multiple(Checkpoint, read=counted_read, pretrained_model=counted_model):
                try:
                    family.build_stage(name, CPU)
                except StopIteration:
                    assert loaded
            assert family.footprint(name).weights == sum(loaded), name


def test_weights_are_the_loaders_to_the_byte(qwen):
    talker = {"first_audio": True, "prefill": {}} if "qwen3" in qwen.name else {}
    assert_weights_are_the_loaders(family_of(qwen, dtype="bfloat16", stages={"talker": talker}))


@pytest.mark.parametrize("kind", ["custom_voice", "voice_design", "base"])
@pytest.mark.slow
def test_qwen3_tts_weights_are_the_loaders_to_the_byte(qwen3_tts, kind):
    assert_weights_are_the_loaders(family_of(qwen3_tts(kind), dtype="bfloat16"))


@pytest.mark.slow
def test_a_cascades_weights_are_the_loaders_to_the_byte():
    assert_weights_are_the_loaders(family_of(CPU_DEFAULT, dtype="bfloat16"))


@pytest.mark.parametrize(
    ("name", "millions", "total"),
    [(QWEN3, [31_720, 3325, 216], 35_259_818_545), (LARGE, [8930, 1351, 449], None), (SMALL, [4700, 385, 449], None)],
)
@pytest.mark.slow
def test_weights_match_the_published_parameter_counts(published, name, millions, total):
    family = published({"model": f"Qwen/{name}", "dtype": "float32"})
    text = family.config.thinker_config.text_config
    counts = [family.footprint(pool).weights // 4 for pool in family.pools]
    counts[1] -= text.vocab_size * text.hidden_size  # The talker's copy of the thinker's embeddings.
    assert counts == pytest.approx([1e6 * count for count in millions], rel=1.5e-3)
    assert total in (None, sum(counts))


class Peak(TorchDispatchMode):
    """The most bytes that tensors made meanwhile hold at once. Attention is taken as a GPU runs it, with no scores."""

    def __init__(self):
        super().__init__()
        self.now, self.most, self._seen = 0, 0, weakref.WeakSet()

    def __enter__(self):
        self._fused = mock.patch.object(
            torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: query.contiguous().clone()
        )
        self._fused.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._fused.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def storages(tree):
            return [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]

        self._seen.update(storages([args, kwargs]))
        result = op(*args, **(kwargs or {}))
        for storage in storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


def peak_of(work):
    with Peak() as peak:
        work()
    return peak.most


def test_the_trace_counts_what_is_alive_at_once():
    def work():
        for _ in range(3):
            x = torch.empty(1000, device="meta")
            x = (x + 1)[::2].mul_(2)
            del x

    assert peak_of(work) == 8000


@pytest.fixture(params=[QWEN3, LARGE])
def full_size(request, tmp_path):
    tiny = request.getfixturevalue("qwen3" if request.param == QWEN3 else "qwen25")
    stages = {"thinker": {"engine": "torch", "max_batch_tokens": 2048}}
    return family_of(full_size_folder(request.param, tiny, tmp_path / "full"), stages=stages)


@pytest.mark.slow
@torch.inference_mode()
def test_the_bounds_hold_for_the_largest_steps_at_the_published_sizes(full_size):
    tracing = pytest.importorskip("tests.support.gpu_tracing", reason="Triton is for Linux alone")
    family, config = full_size, full_size.config
    bounds = {name: family.footprint(name) for name in family.pools}
    is_qwen3 = hasattr(config, "code2wav_config")
    # Layers are all alike, and one's activations are freed before the next.
    talker = config.talker_config.text_config if is_qwen3 else config.talker_config
    for own in config.thinker_config.text_config, talker, *([] if is_qwen3 else [config.token2wav_config.dit_config]):
        own.num_hidden_layers = 2
    with (
        tracing.tracing(),
        mock.patch("ray_omni.engines.torch.graphs.Graphs.compile", lambda _, name, step, *a, **k: step),
    ):
        for name, (pool, spec, own) in family.pools.items():
            family.pools[name] = type(family.pools[name])(pool, spec, own.model_copy(update={"kv_cache_tokens": 4096}))
        stages = {name: family.build_stage(name, tracing.DEVICE) for name in family.pools}
        peaks = {}
        for name, runner in ("thinker", stages["thinker"].engine.runner), ("talker", stages["talker"].runner):
            rows = family.pools[name].settings.max_batch_tokens // 256
            peaks[name] = peak_of(partial(lambda r, rows: r._forward(*r.shapes.example(rows, 256)), runner, rows))
        vocoder = stages["vocoder"].vocoder
        if is_qwen3:
            steps = [
                partial(lambda *shape: vocoder.step(*vocoder.example(*shape, False)), *s) for s in ((64, 4), (16, 16))
            ]
            peaks["vocoder"] = max(map(peak_of, steps))
        else:
            solving = peak_of(lambda: vocoder.dit.solve(*vocoder.example(32, 48)))
            peaks["vocoder"] = solving + peak_of(lambda: vocoder._bigvgan(vocoder.example(32, 28)[1]))
    for name, peak in peaks.items():
        assert 10e6 < peak <= bounds[name].stepping, name


@pytest.mark.slow
@torch.inference_mode()
def test_the_bound_holds_for_the_largest_image_and_slice_of_sound(full_size):
    config = full_size.config.thinker_config
    build_audio, build_vision = full_size.thinker._build_audio, full_size.thinker._build_vision
    audio, vision, text = config.audio_config, config.vision_config, config.text_config
    planes = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    bound = full_size.footprint("thinker").encoding - text.max_position_embeddings * planes * text.hidden_size * 2
    # The encoders read their inputs' sizes from tensors, so these run for real, at a sixteenth of the input.
    audio.encoder_layers, vision.depth = 1, 1
    hear, see = (
        build().to_empty(device="cpu").bfloat16()
        for build in map(partial(partial, without_weights), (build_audio, build_vision))
    )
    patches = torch.zeros(1024, 3 * vision.temporal_patch_size * vision.patch_size**2, dtype=torch.bfloat16)
    frames = 2 * SLICE_FRAMES // 16
    peaks = [
        peak_of(lambda: see(patches, grid_thw=torch.tensor([[1, 32, 32]]))),
        peak_of(lambda: hear(torch.zeros(audio.num_mel_bins, frames).bfloat16(), feature_lens=torch.tensor([frames]))),
    ]
    assert bound / 4 < 16 * max(peaks) <= bound


@pytest.mark.parametrize("gpus", [0.68, 1])
def test_a_replica_sizes_its_cache_as_planned(published, monkeypatch, gpus):
    family = published({"model": f"Qwen/{SMALL}", "stages.thinker.gpus": gpus, "stages.talker.gpus": 0.05})
    card, footprint = 22 * GIB, family.footprint("thinker")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=card))
    pool, spec, own = family.pools["thinker"]
    recording = StageSpec("", own, lambda replica: SimpleNamespace(settings=replica.settings), spec.footprint)
    family.pools["thinker"] = type(family.pools["thinker"])(pool, recording, own)
    settings, tokens = family.build_stage("thinker", GPU).settings, footprint.cache_tokens(gpus * card)
    # vLLM is told the size in its own terms, and the torch engine as a number of tokens.
    assert tokens > footprint.least_tokens and settings.kv_cache_tokens is None
    on_torch = replace(footprint, sizes_own_cache=False)
    assert cache_settings(pool, on_torch, gpus * card) == {"kv_cache_tokens": tokens}
    assert (settings.max_batch_tokens, own.max_batch_tokens) == (2048, 512)

    told = memory_arguments(EngineSpec("", torch.bfloat16, GPU, settings, own, -1, None, footprint), card, 4096)
    assert ("kv_cache_memory_bytes" in told) == (gpus < 1)
    cache = (
        told.get("kv_cache_memory_bytes")
        or told["gpu_memory_utilization"] * card - footprint.weights - footprint.stepping
    )
    assert cache == pytest.approx(tokens * 36 * 2 * 2 * 128 * 2)
    outside = PROCESS_BYTES + footprint.encoding + 4096 * tokens
    assert told["gpu_memory_utilization"] * card + outside < gpus * card

    with pytest.raises(ConfigError, match=r"stages.talker.gpus: the talker needs 2.\d GiB, and its share .* is 1.1"):
        family.build_stage("talker", GPU)
