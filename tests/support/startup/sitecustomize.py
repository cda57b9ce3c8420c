"""Python runs this in every process that the tests start."""

import gc
import os
import sys

import fixed_seed

# By default a replica spends a quarter of its imports' time in collections that find nothing.
gc.set_threshold(30_000)

if fixed_seed.VARIABLE in os.environ:
    fixed_seed.install()

if "".join(sys.orig_argv[1:2]).endswith("default_worker.py"):
    import fork_server

    if path := os.environ.get(fork_server.VARIABLE):
        fork_server.stand_in(path)
