"""The population that the core's generation loop drives, and the two ways to it."""
