"""Decides which GPU each replica gets. It is plain arithmetic, and needs no Ray."""
