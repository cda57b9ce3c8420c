"""Whisper, as a listener."""
