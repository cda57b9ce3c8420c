"""Benchmarks and soaks. docs/performance.md gives the method and the current figures."""

from ray_omni.environment import stay_local

stay_local()
