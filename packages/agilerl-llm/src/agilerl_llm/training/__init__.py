"""The population that the core's generation loop drives, and the task that it trains on."""
