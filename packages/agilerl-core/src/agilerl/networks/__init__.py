"""Whole networks, assembled from evolvable modules."""
