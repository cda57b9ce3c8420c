"""Qwen3-TTS at 12 Hz: a talker that reads text, with the code predictor and the vocoder of Qwen3-Omni."""
