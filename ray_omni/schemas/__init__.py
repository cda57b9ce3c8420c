"""OpenAI's JSON, as both the HTTP routes and the Python client take it."""
