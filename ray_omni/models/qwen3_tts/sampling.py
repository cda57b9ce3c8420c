"""How the talker and its code predictor sample, by the checkpoint's generation_config.json."""

from dataclasses import replace
from typing import Any

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts.plans.sampling import stage_sampling
from ray_omni.pipeline.protocol.request import Request, Sampling

#: What the makers' package uses for a key that the file leaves out.
_DEFAULTS = {
    "do_sample": True,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.05,
    "subtalker_dosample": True,
    "subtalker_temperature": 0.9,
    "subtalker_top_k": 50,
    "subtalker_top_p": 1.0,
}


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return _DEFAULTS | checkpoint.json("generation_config.json", optional=True)


def predictor_defaults(checkpoint: Checkpoint) -> Sampling:
    config = _generation_config(checkpoint)
    temperature = config["subtalker_temperature"] if config["subtalker_dosample"] else 0
    return Sampling(temperature=temperature, top_k=config["subtalker_top_k"], top_p=config["subtalker_top_p"])


class CheckpointSampling:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = _generation_config(checkpoint)
        names = ("temperature", "top_k", "top_p", "repetition_penalty")
        self._defaults = Sampling(**{name: config[name] for name in names})
        self._is_greedy = not config["do_sample"]

    def for_request(self, request: Request) -> Sampling:
        """A request that gives a temperature samples, whatever the checkpoint's `do_sample` says."""
        sampling = stage_sampling(request, "talker", self._defaults)
        if self._is_greedy and request.talker.temperature is None:
            # A temperature of 0 would make the code predictor greedy too, and that has a switch of its own.
            return replace(sampling, top_k=1)
        return sampling
