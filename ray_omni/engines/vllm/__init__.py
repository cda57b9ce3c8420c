"""The thinker on vLLM. Only `engine` and `support` are for outside use, and neither imports vLLM."""
