"""NVIDIA's Parakeet TDT: a FastConformer encoder, and a transducer that gives each token a duration."""
