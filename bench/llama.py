"""Quantised chat models beside llama.cpp at its best: built for this CPU, with its fastest settings for each load."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gguf
import httpx
import torch
import transformers
from numba.core import codegen

from bench import baselines, servers
from bench.comparison import Comparison, Setup, under_load
from bench.servers import Server
from ray_omni import load
from ray_omni.cli.options import DEFAULT_MODEL

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_SLOTS = 8
_SETTINGS = ("-fa on --no-kv-unified", "-fa off --no-kv-unified", "-fa on --kv-unified", "-fa off --kv-unified")
#: If the CPU has the feature that LLVM calls so, llama.cpp must report the other name.
_VECTOR_FEATURES = {"+avx2": "AVX2", "+avx512f": "AVX512", "+avx512vnni": "AVX512_VNNI", "+dotprod": "DOTPROD"}

#: How many requests come at once, and the body of each.
_Load = tuple[int, Callable[[str], dict]]


def int8(setup: Setup) -> Iterator[Comparison]:
    return _compare(setup, DEFAULT_MODEL, "int8", "Q8_0", prompt_tokens=1000)


def int4(setup: Setup) -> Iterator[Comparison]:
    return _compare(setup, LARGE_MODEL, "int4", "Q4_0", prompt_tokens=300, draft=DEFAULT_MODEL)


def _compare(
    setup: Setup, model: str, quantization: str, theirs: str, prompt_tokens: int, draft: str | None = None
) -> Iterator[Comparison]:
    _check_build()
    loads: dict[str, _Load] = {
        f"a prompt of {prompt_tokens} tokens": (1, partial(_long, prompt_tokens)),
        "1 at once": (1, _short),
        f"{_SLOTS} at once": (_SLOTS, _short),
    }
    weights = _quantise(model, theirs, setup.folder)
    best = _fastest_settings(weights, loads, setup)
    peers = {}
    for settings in set(best.values()):
        with _llama_server(weights, settings) as server:
            for name in (name for name in loads if best[name] == settings):
                peers[name] = under_load(f"{theirs}, {settings}", server, setup, *loads[name], ours=False)
    rounded = f"stages.thinker.quantization={quantization}"
    with servers.ray_omni(model, rounded) as server:
        for name, own in loads.items():
            yield Comparison(f"{model}, {name}", under_load(quantization, server, setup, *own), peers[name])
    if draft:
        with servers.ray_omni(model, rounded, f"stages.thinker.draft_model={draft}") as server:
            ours = under_load(f"{quantization}, drafted", server, setup, *loads["1 at once"])
        yield Comparison(f"{model}, 1 at once, where only ours has a draft model", ours, peers["1 at once"])


def _short(question: str) -> dict:
    return load.chat_body(question, 64, speak=False)


def _long(tokens: int, question: str) -> dict:
    """The sentence has 11 tokens, and the question with the chat template about 45."""
    return load.chat_body(question + " The tide comes in, and the tide goes out." * ((tokens - 45) // 11), 2, False)


def _fastest_settings(weights: Path, loads: dict[str, _Load], setup: Setup) -> dict[str, str]:
    """For each load, the settings with which one round of it took the least time."""
    seconds: dict[str, dict[str, float]] = {name: {} for name in loads}
    for settings in _SETTINGS:
        with _llama_server(weights, settings) as server:
            load.run(server.url, [load.chat_body("Hello", 2, speak=False)], 1)
            for group, (name, (count, body)) in enumerate(loads.items()):
                run = load.run(server.url, list(map(body, setup.questions(0, count, group))), count)
                seconds[name][settings] = run.summary()["job_s"]
    for name, times in seconds.items():
        print(f"llama.cpp, {name}: " + ", ".join(f"{time:.2f} s with {own}" for own, time in times.items()))
    return {name: min(times, key=times.__getitem__) for name, times in seconds.items()}


def _check_build() -> None:
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        raise SystemExit("This scenario needs llama-server and llama-quantize on PATH, built with -DGGML_NATIVE=ON.")
    # The server lists its instruction sets before it finds that this is no model.
    command = ["llama-server", "-m", os.devnull, "--verbosity", "4", "--host", "127.0.0.1", "--port", "0"]
    log = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    print(subprocess.check_output(["llama-server", "--version"], stderr=subprocess.STDOUT, text=True).strip())
    built_with = re.findall(r"(\w+) = 1 \|", log)
    print(f"llama.cpp has {', '.join(built_with)}, and runs on {os.cpu_count()} threads.")
    features = codegen.get_host_cpu_features().split(",")
    missing = [name for feature, name in _VECTOR_FEATURES.items() if feature in features and name not in built_with]
    if missing:
        raise SystemExit(f"This llama.cpp lacks the CPU's {', '.join(missing)}. Build it with -DGGML_NATIVE=ON.")


@contextmanager
def _llama_server(weights: Path, settings: str) -> Iterator[Server]:
    def is_ready(url: str, log: str) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").status_code == 200
        return False

    sizes = ["-np", _SLOTS, "-t", os.cpu_count() or 1, "-c", 1280 * _SLOTS]
    with servers.running(["llama-server", "-m", weights, *sizes, *settings.split()], is_ready) as server:
        yield server


def _quantise(model: str, kind: str, folder: Path) -> Path:
    """llama.cpp's own tool chooses the type of each tensor, as it does for the files that people download."""
    exact = folder / "f16.gguf"
    quantised = folder / f"{kind}.gguf"
    baselines.in_own_process(_write_gguf, model, exact)
    subprocess.run(["llama-quantize", exact, quantised, kind], check=True, capture_output=True)
    exact.unlink()
    return quantised


def _write_gguf(model: str, path: Path) -> None:
    """A Llama-shaped SmolLM in float16, for llama.cpp."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    source = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float16)
    config = source.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    ids = range(config.vocab_size)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in tokenizer.added_tokens_decoder else gguf.TokenType.NORMAL for n in ids]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in source.named_parameters():
        tensor = parameter.detach()
        stored = names.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring pairs.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(stored, (tensor if tensor.ndim == 2 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
