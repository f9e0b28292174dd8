from agilerl.data.tables import read_csv as read_csv
