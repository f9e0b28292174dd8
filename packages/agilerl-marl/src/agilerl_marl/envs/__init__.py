"""PettingZoo's environments as the core's. Workers import these, so nothing here needs torch."""
