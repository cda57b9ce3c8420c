"""Each shipped GPU config is loaded through a model of CUDA's allocator, on the cards that it names."""

import gc
from unittest import mock

import pytest
import torch

from ray_omni.engines.footprint import PROCESS_BYTES
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.loading import checkpoint
from ray_omni.loading.checkpoint import Checkpoint, without_weights
from ray_omni.parts.family import cache_settings
from ray_omni.parts.replica import Replica
from ray_omni.placement.planner import plan_on
from tests.support.cuda_allocator import MIB, CachingAllocator, Following
from tests.support.shipped import DEPLOYMENT_FILES, PRESETS, args_and_nodes, node

tracing = pytest.importorskip("tests.support.gpu_tracing", reason="Triton is for Linux alone")
GPU_CONFIGS = [path for path in (*DEPLOYMENT_FILES, *PRESETS) if not path.stem.startswith("cpu")]


def test_the_model_shows_the_hole_that_joining_loaded_tensors_leaves():
    with Following(allocator := CachingAllocator()):
        loaded = torch.empty(100 * MIB, dtype=torch.uint8, device="meta")
        joined = torch.cat([loaded, loaded[:MIB]])
        del loaded
        pins_the_freed_segment = torch.empty(2 * MIB, dtype=torch.uint8, device="meta")
    allocator.empty_cache()
    assert allocator.reserved == 202 * MIB
    del joined, pins_the_freed_segment
    allocator.empty_cache()
    assert (allocator.reserved, allocator.peak) == (0, 202 * MIB)


def _blank_model(self, kind, dtype, **options):
    """What transformers would load: a model on the host, whose memory is never touched."""
    from transformers import AutoConfig

    config = self.pretrained(AutoConfig)
    build = getattr(kind, "from_config", None) or kind._from_config
    model = checkpoint.without_weights(lambda: build(config, dtype=dtype)).to_empty(device="cpu")
    model.tie_weights()
    return (model, {"missing_keys": []}) if options.get("output_loading_info") else model


@pytest.fixture
def with_other_files(qwen3, qwen25):
    """A published model has only its config here, so its tokenizer and its voices are those of a small one."""
    pretrained = Checkpoint.pretrained

    def from_a_small_model(self, kind, **options):
        if "Config" not in kind.__name__:
            small = {"Qwen3-Omni": qwen3, "Qwen2.5-Omni": qwen25, "whisper": "openai/whisper-base"}
            self = Checkpoint(next((str(own) for name, own in small.items() if name in self.name), self.name))
        return pretrained(self, kind, **options)

    voice = {"bos_token": 1, "cond": torch.zeros(1, 192), "ref_mel": torch.zeros(1, 400, 80)}
    with (
        mock.patch.multiple(Checkpoint, pretrained=from_a_small_model, pretrained_model=_blank_model),
        mock.patch("ray_omni.models.qwen2_5_omni.family.Qwen25Omni._speakers", {"Chelsie": voice}),
        mock.patch("ray_omni.models.qwen2_5_omni.token2wav.Dit.voice", lambda *args: torch.zeros(2, 1)),
        mock.patch("ray_omni.models.kokoro.voice.Kokoro.styles"),
        mock.patch("ray_omni.models.whisper.recogniser.WhisperRecogniser._warm_up"),
    ):
        yield


def load(build, replica):
    """Gives the allocator once the weights and the KV cache are in place, and what was built."""
    following = Following(allocator := CachingAllocator())
    with (
        tracing.tracing(),
        mock.patch.object(tracing.CudaKernels, "warm_up"),
        mock.patch.object(Graphs, "compile"),
        mock.patch.object(checkpoint, "without_weights", following.paused()(without_weights)),
        mock.patch.object(checkpoint, "unread", following.paused()(checkpoint.unread)),
        torch.inference_mode(),
        following,
    ):
        built = build(replica)
    gc.collect()
    allocator.empty_cache()
    return allocator, built


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("path", GPU_CONFIGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_config_fits_with_its_planned_caches(published, with_other_files, path):
    assert_loads(published, *args_and_nodes(path))


@pytest.mark.slow
def test_qwen3_omni_starts_on_one_80_gb_card(published, with_other_files):
    assert_loads(published, {"model": "Qwen/Qwen3-Omni-30B-A3B-Instruct"}, [node("a", 79.1)])


def assert_loads(published, args, nodes):
    family = published(args)
    plan = plan_on(family, family.settings.ingress, nodes)
    assert any(own.cards for own in plan.assignments)
    for assignment in (own for own in plan.assignments if own.cards):
        pool, footprint, share = family.pools[assignment.demand.name], assignment.demand.footprint, assignment.memory
        settings = pool.settings.on_gpu().model_copy(update=cache_settings(pool.id, footprint, share))
        replica = Replica(pool.id, settings, tracing.DEVICE, torch.bfloat16, footprint)
        # vLLM loads and measures for itself. A thinker that is on one card is held to the plan with our own loader.
        is_thinker = pool.id.stage == "thinker"
        if len(assignment.cards) > 1:
            continue
        thinker = next((part for part in family.parts if hasattr(part, "text_model")), None)
        allocator, built = load(thinker.text_model if is_thinker else pool.stage.build, replica)

        cache = footprint.cache_tokens(share) * footprint.token_bytes
        held = allocator.reserved + (cache if is_thinker else 0)
        if network := getattr(getattr(built, "recogniser", None), "network", None):
            # Whisper's KV cache has a fixed size, and is counted with its working memory.
            held -= sum(layer._cache.nbytes for layer in network._decoding)
        # Qwen2.5-Omni's vocoder folds a sixth of its weights into constants.
        assert held >= 0.8 * footprint.weights + cache, "the replay has missed some of the weights"
        assert held + PROCESS_BYTES + footprint.stepping + footprint.encoding <= share, pool.id
        assert allocator.peak + PROCESS_BYTES <= share, pool.id
        if "Omni" in args["model"] and pool.id.stage == "talker":
            assert built.context >= 16_384
