"""One frozen model, the adapters on it, and the two things done with it: scoring and sampling."""
