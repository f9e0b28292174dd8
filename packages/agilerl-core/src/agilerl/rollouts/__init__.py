"""Gathering on-policy experience."""
