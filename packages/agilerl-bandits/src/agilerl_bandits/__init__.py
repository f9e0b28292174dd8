"""Contextual bandits for agilerl. Its names are under `agilerl.`, and nothing here is public."""
