"""Users' text files and tables, as people save them. The core and every plugin read them here."""
