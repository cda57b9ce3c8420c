"""Qwen3-Omni: a mixture-of-experts thinker and talker, a code predictor, and code2wav."""
