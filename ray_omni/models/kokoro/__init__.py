"""Kokoro, a StyleTTS 2 voice. Its weights are read from its ONNX file, and run in torch and on the kernels."""
