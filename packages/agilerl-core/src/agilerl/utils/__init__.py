"""Established import paths. Each function here is a few lines over the rest of the library."""
