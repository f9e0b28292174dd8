"""From a user's table to numbers: its cells, their meaning, and the encoding of a row."""
