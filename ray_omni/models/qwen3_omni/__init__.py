"""Qwen3-Omni: a mixture-of-experts thinker and talker, a code predictor, and code2wav."""

from ray_omni.models.qwen3_omni.family import Qwen3Omni

FAMILY = Qwen3Omni
