"""All that touches Ray."""

import os

# A replica imports this before torch. By default torch's threads spin for milliseconds after each operation, on cores
# that the kernels' threads and the other stages are waiting for.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
