"""Other libraries that can do a part of the work. Each is imported only when it is asked for."""
