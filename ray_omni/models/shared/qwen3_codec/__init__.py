"""The code predictor and the vocoder that Qwen3-Omni and Qwen3-TTS share."""
