"""Pieces of a request's plan that several models use. A frontend adds them together."""
