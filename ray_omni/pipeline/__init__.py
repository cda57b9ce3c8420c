"""What every stage shares: messages, streams, connectors and the path of a request."""
