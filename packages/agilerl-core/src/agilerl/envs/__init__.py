"""Making environments, encoding their spaces, and stepping them in one transition form."""
