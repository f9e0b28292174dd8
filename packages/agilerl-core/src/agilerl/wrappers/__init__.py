"""Wrappers around networks, environments and agents."""
