"""Engines that run a language model step by step."""
