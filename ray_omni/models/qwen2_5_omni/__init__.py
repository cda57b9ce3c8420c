"""Qwen2.5-Omni: a dense thinker and talker, then a DiT and BigVGAN."""

from ray_omni.models.qwen2_5_omni.family import Qwen25Omni

FAMILY = Qwen25Omni
