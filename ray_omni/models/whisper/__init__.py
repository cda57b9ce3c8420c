"""Whisper: a transcription server by itself, and a cascade's listener."""
