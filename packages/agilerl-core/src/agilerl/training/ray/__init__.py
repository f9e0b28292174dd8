"""Populations that put another one to work in several processes."""
