"""Any chat model, with Whisper for ears and Piper for a voice."""

from ray_omni.models.cascade.family import Cascade

FAMILY = Cascade
