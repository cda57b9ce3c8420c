"""A thinker behind an OpenAI-compatible endpoint."""
