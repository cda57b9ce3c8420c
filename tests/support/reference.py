from functools import cache

from ray_omni.models.qwen3_omni.reference import Qwen3Reference
from tests.support.rig import CPU, family_of


@cache
def reference_for(folder):
    """transformers on a tiny checkpoint, in float32."""
    reference = family_of(folder).reference(CPU)
    reference.is_qwen3 = isinstance(reference, Qwen3Reference)
    return reference
