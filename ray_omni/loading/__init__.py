"""Reads a model's files: the hub, checkpoints and quantised weights."""
