"""report.html: Python reduces a journal to columns, and the scripts in `assets` draw them."""
