"""What `ray-omni transcribe` and `ray-omni speak` do with files, in this process or through a running service."""
