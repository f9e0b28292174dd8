from agilerl.data.tables import TABLE_SUFFIXES as TABLE_SUFFIXES
from agilerl.data.tables import read_table as read_table
