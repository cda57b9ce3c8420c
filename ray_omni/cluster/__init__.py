"""All that touches Ray."""

import gc
import os

# A replica imports this before torch. By default torch's threads spin for milliseconds after each operation, on cores
# that the kernels' threads and the other stages are waiting for.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

if "RAY_RAYLET_PID" in os.environ:  # Only in Ray's workers.
    # Imports make many objects and no garbage. `Sweeper` ends this.
    gc.set_threshold(100_000)
    # transformers warns about our own calls, which an operator cannot act on.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
