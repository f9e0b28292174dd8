"""From files and datasets to rows of tokens."""
