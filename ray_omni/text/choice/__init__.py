"""The choice step: how a model whose chat template knows no tools decides between calls and words."""
