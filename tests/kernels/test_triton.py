"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from ray_omni import Sampling
from ray_omni.engines.torch.sampler import plan_draws
from ray_omni.kernels import Kernels
from ray_omni.parts import replica
from tests.support.equality import assert_best_choices, assert_matches_reference
from tests.support.kernel_cases import CASES, Maker, check
from tests.support.rig import Rig
from tests.support.samples import endless, seeded

cuda = pytest.importorskip("ray_omni.kernels.cuda", reason="Triton is for Linux alone")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OPERATIONS = cuda.CudaKernels.operations

# The interpreter computes with NumPy, which warns of the infinities that masks rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(DEVICE.type == "cpu")))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_kernel_matches_its_torch_version(name, dtype):
    """The interpreter cannot compute in bfloat16, so float16 stands for it."""
    for seed in range(16) if dtype == torch.float32 else range(16, 24):
        check(name, cuda.CudaKernels(DEVICE, dtype), seed)


@pytest.mark.slow
@pytest.mark.extended
async def test_a_whole_request_matches_transformers(qwen3, monkeypatch):
    monkeypatch.setattr(replica, "load_kernels", cuda.CudaKernels)
    small = {"kv_cache_tokens": 48, "max_requests": 1}
    stages = {"thinker": small | {"engine": "torch"}, "talker": small, "vocoder": {"max_requests": 1}}
    rig = Rig(qwen3, device=DEVICE, dtype="float32", stages=stages)
    for pool in ("thinker", "talker"):
        rig.runner(pool).looks_ahead = True
    greedy, sampled = endless("Hi there", 4, 4), seeded("Hello", 3, 3)
    assert_matches_reference(qwen3, greedy, await rig.one(greedy))
    assert_best_choices(qwen3, sampled, await rig.one(sampled))
    reports = [stage["replicas"][0] for stage in (await rig.status())["stages"].values()]
    assert [(report["kernels"], report["fallbacks"]) for report in reports] == [("triton", {})] * 3


@pytest.mark.slow
@pytest.mark.extended
def test_a_real_vocabulary_is_sampled_in_parts_with_the_same_draws():
    """The logits are as peaked as a trained model's, so that most parts are passed over."""
    filters = [(0, 0, 1), (0.8, 20, 0.8), (1, 0, 1), (1, 0, 0.7), (1.5, 0, 0.3), (1, 3000, 0.95)]
    samplings = [Sampling(temperature=t, top_k=k, top_p=p, seed=5) for t, k, p in filters]
    logits = 4 * torch.randn(len(filters), 152_064, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    draws = plan_draws(samplings, range(len(filters)), logits.shape[1], DEVICE)
    ours, expected = (
        kind(DEVICE, torch.float32).sample(logits, draws, None, logits.new_empty(len(logits), dtype=torch.int64))
        for kind in (cuda.CudaKernels, Kernels)
    )
    assert ours.tolist() == expected.tolist() != logits.argmax(1).tolist()


def _fails_to_build(*args, **kwargs):
    raise RuntimeError("out of resource: shared memory")


def _with_fault(name, fault):
    """The torch versions as if they were tuned ones, but for one."""
    plain = cuda.CheckedKernels(DEVICE, torch.float32)._reference

    def differs(self, *args, **kwargs):
        result = getattr(plain, name)(*args, **kwargs)
        result.view(-1)[-1] += 1 + result.nan_to_num().abs().max()
        return result

    members = {"operations": OPERATIONS, name: differs if fault == "differs" else _fails_to_build}
    return type("Faulty", (cuda.CheckedKernels,), members)


@pytest.mark.parametrize("fault", ["differs", "fails to build"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_faulty_kernel_falls_back_alone(name, fault, caplog):
    kernels = _with_fault(name, fault)(DEVICE, torch.float32)
    # What the warm-up computes is right too.
    kernels.warm_up(lambda: [check(other, kernels, 1) for other in OPERATIONS])
    assert list(kernels.fallbacks) == [f"{name} kernel"] and f"without the {name} kernel" in caplog.text
    check(name, kernels, 2)


def test_a_kernel_that_stores_the_wrong_keys_is_caught():
    class Forgetful(cuda.CheckedKernels):
        operations = ("rotate_and_store",)

        def rotate_and_store(self, qkv, rotation, norm, cache, slot_mapping):
            return super().rotate_and_store(qkv, rotation, norm, cache.clone(), slot_mapping)

    kernels = Forgetful(DEVICE, torch.float32)
    kernels.warm_up(lambda: CASES["rotate_and_store"](kernels, Maker(kernels, 0)))
    assert list(kernels.fallbacks) == ["rotate_and_store kernel"]


async def test_a_stage_serves_without_a_faulty_kernel_and_its_status_says_so(qwen3, monkeypatch):
    monkeypatch.setattr(replica, "load_kernels", _with_fault("experts", "differs"))
    small = {"kv_cache_tokens": 64, "max_requests": 1}
    stages = {"thinker": small | {"engine": "torch"}, "talker": small, "vocoder": {"max_requests": 1}}
    rig, request = Rig(qwen3, device=DEVICE, dtype="float32", stages=stages), endless("Hi there", 4, 4)
    assert_matches_reference(qwen3, request, await rig.one(request))
    found = {name: stage["replicas"][0]["fallbacks"] for name, stage in (await rig.status())["stages"].items()}
    assert [name for name in found if "experts kernel" in found[name]] == ["thinker", "talker"]
