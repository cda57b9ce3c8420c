"""Piper's voices, which run on onnxruntime."""
