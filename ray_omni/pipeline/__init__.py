"""Takes a request through the graph of stages that its model's family declares. It knows no model and no stage."""
