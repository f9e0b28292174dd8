"""Teams whose agents' interests are opposed: who is against whom, and how they are scored."""
