"""PettingZoo's environments, one by one and vectorised. Workers import these: no torch here."""
