"""What every voice does with a text before it speaks: Markdown, sentences, scripts and numbers."""
