"""Python runs this in every process that the tests start."""

import gc

# By default a replica spends a quarter of its imports' time in collections that find nothing.
gc.set_threshold(30_000)
