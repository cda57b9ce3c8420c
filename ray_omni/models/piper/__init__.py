"""Piper: a speech server by itself, and a cascade's voice."""
