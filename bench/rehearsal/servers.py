"""Servers whose stages are stand-ins, and whose tensors have the published sizes wherever they leave a process."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import servers
from bench.rehearsal import stand_ins
from tests.support.checkpoints import write_qwen3
from tests.support.full_size import DATA
from tests.support.qwen3_tts import write_qwen3_tts

_KV_KEYS = ("num_hidden_layers", "num_key_value_heads", "head_dim")


@dataclass(frozen=True)
class Layout:
    #: A key of `STEP_COSTS`.
    model: str
    settings: tuple[str, ...] = ()
    #: Whether every message goes through Ray, as it does between nodes.
    separate_nodes: bool = False


LAYOUTS = {
    "omni": Layout("omni"),
    "omni_split": Layout("omni", ("stages.thinker.prefill={kv_cache_tokens: 8192, max_batch_tokens: 2048}",)),
    "omni_first_audio": Layout("omni", ("stages.talker.first_audio=true",)),
    "omni_separate_nodes": Layout("omni", separate_nodes=True),
    "tts": Layout("tts"),
}


def write_model(model: str, folder: Path) -> Path:
    """A tiny checkpoint. Its features, codes and samples have the real sizes already, and the rest is widened here."""
    if model == "tts":
        return write_qwen3_tts(folder, "custom_voice")
    config = json.loads((write_qwen3(folder) / "config.json").read_text())
    published = json.loads((DATA / "Qwen3-Omni-30B-A3B-Instruct.json").read_text())
    thinker = config["thinker_config"]
    real = published["thinker_config"]["text_config"]
    thinker["text_config"] |= {key: real[key] for key in (*_KV_KEYS, "hidden_size")}
    thinker["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
    thinker["audio_config"]["output_dim"] = real["hidden_size"]
    thinker["vision_config"]["out_hidden_size"] = real["hidden_size"]
    config["talker_config"]["thinker_hidden_size"] = real["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def serving(layout: Layout, model: Path, logs: Path) -> Iterator[servers.Server]:
    """Each stage writes its device's log to `logs`, under its pool's name."""
    logs.mkdir()
    options = {"model": layout.model, "folder": str(logs), "separate_nodes": layout.separate_nodes}
    environment = os.environ | {stand_ins.VARIABLE: json.dumps(options), "PYTHONPATH": str(Path(__file__).parents[2])}
    settings = ["dtype=bfloat16", f"connector={stand_ins.__name__}:Connector", *layout.settings]
    for pool in ("thinker", "talker") if layout.model == "omni" else ("talker",):
        keys = {"threads": 1, "gpus": 0, "kv_cache_tokens": 32768, "max_batch_tokens": 2048}
        settings += [f"stages.{pool}.{key}={value}" for key, value in keys.items()]
    command = [Path(sys.executable).with_name("ray-omni"), "serve", model, "stages.vocoder.gpus=0", *settings]
    with servers.running(command, lambda url, log: "Ready at" in log, env=environment) as server:
        yield server
