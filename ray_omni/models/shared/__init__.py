"""What several models have in common. A model imports from here, and never from another model."""
