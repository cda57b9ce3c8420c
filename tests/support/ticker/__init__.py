"""A toy listener, which shows that a listener is one folder and one line of the registry."""
