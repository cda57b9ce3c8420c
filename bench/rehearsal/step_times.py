"""How long each step would take on an H100. These are estimates from arithmetic: no GPU has measured them."""

from dataclasses import dataclass

#: Four fifths of the 3.35 TB/s in NVIDIA's data sheet for the H100 SXM.
BYTES_PER_S = 2.7e12
#: Two fifths of its 989 dense bfloat16 TFLOPS.
FLOPS = 4e14
#: What one kernel of a graph adds. It is a usual figure for short kernels that wait for each other, and the least
#: certain one here.
LAUNCH_S = 3.7e-6


@dataclass(frozen=True)
class StepCost:
    launches: int
    #: The weights that every step reads.
    dense_bytes: float
    #: For each token, row or frame.
    flops: float
    source: str
    #: The weights of all the experts, and the share of them that one token takes.
    expert_bytes: float = 0
    expert_share: float = 0

    def seconds(self, items: int) -> float:
        experts_read = 1 - (1 - self.expert_share) ** items
        reading = (self.dense_bytes + experts_read * self.expert_bytes) / BYTES_PER_S
        return self.launches * LAUNCH_S + max(reading, items * self.flops / FLOPS)


_TRACED = "launches from `bench.gpu_budget`, sizes from the published config"
_SHARED = {
    "predictor": StepCost(345, 2.42e9, 2.5e9, _TRACED),
    "vocoder": StepCost(170, 0.43e9, 5e9, _TRACED),
}
#: By model, and then by step.
STEP_COSTS = {
    "omni": {
        "encoder": StepCost(1350, 1.3e9, 5e9, "500 eager launches of 10 us each, sizes from the published config"),
        "thinker": StepCost(720, 2.4e9, 6.1e9, "15 launches a layer, sizes from the published config", 58e9, 8 / 128),
        "talker": StepCost(200, 0.31e9, 0.6e9, _TRACED, 6.04e9, 6 / 128),
        **_SHARED,
    },
    "tts": {"talker": StepCost(160, 0.88e9, 0.88e9, _TRACED), **_SHARED},
}
