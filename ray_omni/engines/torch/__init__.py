"""An engine in plain torch: continuous batching over a paged KV cache."""
