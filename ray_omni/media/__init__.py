"""Decoding, encoding and fetching media, within limits."""
