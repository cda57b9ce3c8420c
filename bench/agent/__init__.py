"""A voice agent on a trained model: its calls of tools, its delay, and its work with the agent libraries."""
