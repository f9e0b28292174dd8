"""AgileRL's long API, as thin adapters over the rest. `plugins.paths` gives them its paths."""
