"""Python runs this in every process that the tests start."""

import gc
import os
import sys

import fixed_seed

# By default a replica spends a quarter of its imports' time in collections that find nothing.
gc.set_threshold(200_000)

if fixed_seed.VARIABLE in os.environ:
    fixed_seed.install()

if sys.platform == "linux":
    import fork_server

    fork_server.stand_in_if_served()
