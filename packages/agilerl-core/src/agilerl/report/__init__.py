"""Reporters. They see only the rows of the journal."""
