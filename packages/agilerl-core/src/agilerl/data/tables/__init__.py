"""Users' text files and tables, as people save them. The core and every plugin read them here."""

from agilerl.data.tables.readers import TABLE_SUFFIXES, read_csv, read_table
from agilerl.data.tables.text import read_text, suffix_of

__all__ = ["TABLE_SUFFIXES", "read_csv", "read_table", "read_text", "suffix_of"]
