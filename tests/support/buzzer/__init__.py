"""A toy voice, which shows that a voice is one folder and one line of the registry."""
