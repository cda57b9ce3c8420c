"""A folder for each model, and the registry that finds the folder for a name."""
