"""A simulation of the pipeline at a GPU's pace. Everything is real but the arithmetic, which is replaced by waits."""
