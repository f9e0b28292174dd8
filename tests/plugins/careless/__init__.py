"""A plugin in which each part has one common mistake."""
