"""A replica's side of a request: the stage protocol and the loop that runs it."""
