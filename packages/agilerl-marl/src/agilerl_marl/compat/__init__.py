"""AgileRL's long API for teams, as adapters. Nothing else in this plugin imports it."""
