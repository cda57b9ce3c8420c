"""What the engine refuses at start, plain chat models, and how its processes end."""

import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from ray_omni.common.errors import ConfigError
from ray_omni.engines.base import EngineSpec, Generation
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import ThinkerSettings
from ray_omni.engines.vllm.defaults import moe_backend, with_prefill_graphs
from ray_omni.engines.vllm.engine import VllmEngine
from ray_omni.engines.vllm.rotary import pack_positions, unpack_positions
from ray_omni.engines.vllm.support import check_supported
from ray_omni.loading.quantised import scheme_of
from ray_omni.pipeline.protocol.request import Sampling
from tests.support.chat_models import SHORT_ROPE_TOKENS, long_rope, write_chat_model
from tests.support.vllm_cpu_engines import Run, running, start, thinker


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"quantization": "int8"}, "stages.thinker.quantization"),
        ({"gpus": 0}, "stages.thinker.gpus"),
        ({"prefill": {"gpus": 0}}, "stages.thinker.prefill.gpus"),
        ({"vllm_args": {"tensor_parallel_size": 2}}, "tensor_parallel_size: set stages.thinker.gpus"),
        ({"vllm_args": {"distributed_executor_backend": "ray"}}, "vllm_args.distributed_executor_backend"),
        ({"vllm_args": {"speculative_config": {}}}, "vllm_args.speculative_config"),
        ({"vllm_args": {"kv_cache_dtype": "fp8"}, "prefill": {}}, "vllm_args.kv_cache_dtype"),
    ],
)
def test_a_refusal_names_the_key(keys, named):
    with pytest.raises(ConfigError, match=named):
        check_supported(ThinkerSettings(engine="vllm", **keys))


def test_ordinary_settings_pass():
    check_supported(ThinkerSettings(engine="vllm", gpus=2, prefill={"gpus": 0.5}, vllm_args={"quantization": "fp8"}))


def test_a_machine_without_a_gpu_is_refused():
    with pytest.raises(ConfigError, match="needs a GPU"):
        VllmEngine(
            EngineSpec("any", torch.float32, torch.device("cpu"), ThinkerSettings(gpus=1), ThinkerSettings(), None)
        )


def test_without_vllm_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[vllm\]"'):
        check_supported(ThinkerSettings(engine="vllm"))


@pytest.mark.slow
@pytest.mark.extended
def test_wrong_hidden_states_are_refused(qwen3, forked):
    children = set(psutil.Process().children())
    with pytest.raises(ConfigError, match=r"cuda_graphs: .* away from an eager pass"):
        start(qwen3, capture_layer=2, worker="StaleWorker")
    assert set(psutil.Process().children()) <= children


@pytest.mark.slow
@pytest.mark.extended
def test_a_plain_chat_model_runs_split_until_vllm_dies(qwen3, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=500, num_hidden_layers=2, initializer_range=0.2, **sizes))
    llama.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(qwen3).save_pretrained(tmp_path)
    prompt, greedy = Prompt(list(range(3, 80))), Sampling(temperature=0)
    generated = llama.generate(torch.tensor([prompt.token_ids]), max_new_tokens=8, eos_token_id=None)
    expected = generated[0, -8:].tolist()

    with closing(start(tmp_path, capture_layer=None, prefill={}, prefix_caching=False)) as engine:
        results = Run(engine, [Generation("whole", prompt, greedy)]).finish()
        assert (results["whole"].tokens, results["whole"].hidden_states) == (expected, [])
        prefilled = Run(engine, [Generation("a", prompt, greedy, prefill_only=True)]).finish()["a"].prefilled
        run = Run(engine, [Generation("a", prompt, greedy, prefilled=prefilled)])
        assert run.finish()["a"].tokens == expected
        assert run.counted("computed_tokens") == 8

        banned = expected[:1]
        suppressed = llama.generate(generated[:, :-8], max_new_tokens=8, eos_token_id=None, suppress_tokens=banned)
        run = Run(engine, [Generation("b", prompt, greedy, banned=banned)])
        assert run.finish()["b"].tokens == suppressed[0, -8:].tolist()

        psutil.Process(engine.pid).kill()
        engine.add(Generation("late", prompt, greedy))
        with pytest.raises(ConnectionError, match="was killed by SIGKILL"):
            engine.step(["late"])
        engine.remove("late")
    assert "vllm" not in sys.modules


@pytest.mark.slow
@pytest.mark.extended
def test_a_context_that_would_give_short_requests_the_long_rotation_is_refused(qwen3, forked, tmp_path):
    write_chat_model(tmp_path, "phi3", long_rope("phi3"))
    AutoTokenizer.from_pretrained(qwen3).save_pretrained(tmp_path)
    arguments = thinker()["vllm_args"] | {"max_model_len": SHORT_ROPE_TOKENS + 1}
    with pytest.raises(ConfigError, match=f"max_model_len: set it to at most {SHORT_ROPE_TOKENS}"):
        start(tmp_path, capture_layer=None, vllm_args=arguments)


def is_worker(process):
    return running(process) and "--multiprocessing-fork" in process.cmdline()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.timeout(240)
def test_workers_die_with_the_process_that_started_them(qwen25, pytestconfig):
    """Even workers that hang, and so never notice by themselves."""
    code = f"from tests.support.vllm_cpu_engines import start; start({str(qwen25)!r}, -1, gpus=2); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, cwd=pytestconfig.rootpath) as parent:
        family = []
        try:
            while sum(map(is_worker, family)) < 2:
                assert parent.poll() is None
                time.sleep(0.2)
                family = psutil.Process(parent.pid).children(recursive=True)
            for process in filter(is_worker, family):
                process.suspend()
            parent.kill()
            while any(map(running, family)):
                time.sleep(0.2)
        finally:
            parent.kill()
            for process in filter(running, family):
                process.kill()


@pytest.mark.parametrize(
    ("described", "capability", "backend"),
    [
        (None, (9, 0), "triton"),
        ({"quant_method": "fp8"}, (9, 0), "triton"),
        ({"quant_method": "fp8"}, (8, 0), "marlin"),
        ({"quant_method": "awq", "bits": 4}, (9, 0), "marlin"),
        ({"quant_method": "gptq", "bits": 8}, (9, 0), "marlin"),
        (
            {"config_groups": {"all": {"weights": {"num_bits": 8}, "input_activations": {"type": "int"}}}},
            (8, 0),
            "triton",
        ),
    ],
)
def test_the_experts_run_on_kernels_that_come_with_vllm(described, capability, backend):
    assert moe_backend(scheme_of({"quantization_config": described}), capability) == backend


def test_a_spoken_turn_gets_a_graph_unless_the_sizes_are_given():
    (sizes,) = with_prefill_graphs({}, 2048).values()
    assert sizes == [16, 32, 64, 128, 256, 384, 512, 768, 1024]
    own = {"max_prefill_cudagraph_capture_tokens": 64}
    assert with_prefill_graphs(own, 2048) == own


def test_packed_positions_keep_their_fraction_as_vllm_counts_on():
    positions = torch.tensor([0, 0.99999, 37.142857, 65_535.5])
    packed = pack_positions(positions).int()
    torch.testing.assert_close(unpack_positions(packed.long() + 1000), positions + 1000, rtol=0, atol=2e-4)
