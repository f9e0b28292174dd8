"""The generation loop, and the populations that it drives."""
