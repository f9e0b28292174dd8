"""Munchausen DQN, a shrink-and-perturb mutation, and truncation selection."""
