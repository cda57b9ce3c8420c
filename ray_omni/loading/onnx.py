"""Opens ONNX models."""

import os
from typing import Any


def load_onnxruntime() -> Any:
    # It reports usage to its maker unless told not to before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def small_session(path: str) -> Any:
    """For a model too small to gain from threads."""
    runtime = load_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
