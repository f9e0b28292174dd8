"""The run folder: its configuration, journal and checkpoints."""
