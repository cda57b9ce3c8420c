"""SmolVLM and the other Idefics3 models: chat models that see pictures."""
