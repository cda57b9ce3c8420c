"""The ingress's side of a request: admission, attempts and the journal."""
