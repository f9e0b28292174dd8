"""Agents in forms that need no agilerl."""
