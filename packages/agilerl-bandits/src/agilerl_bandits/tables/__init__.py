"""From a user's table to contexts, in the order raw, values, columns, parsing, encoding."""
