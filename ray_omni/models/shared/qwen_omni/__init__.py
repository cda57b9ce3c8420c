"""What the Qwen omni families share."""
