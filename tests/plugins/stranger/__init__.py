"""A plugin with one of everything, written from the manual alone."""
