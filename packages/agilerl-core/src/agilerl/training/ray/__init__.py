"""Training on Ray: the population that directs workers, the workers, and their cluster."""
