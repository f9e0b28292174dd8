"""Teams: the core's algorithms on joint observations, with networks for each group of agents."""
