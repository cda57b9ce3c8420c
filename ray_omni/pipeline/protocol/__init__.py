"""What the ingress and the stages both know: requests, events, messages, streams and the graph."""
