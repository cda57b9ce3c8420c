"""Qwen2.5-Omni: a dense thinker and talker, then a DiT and BigVGAN."""
