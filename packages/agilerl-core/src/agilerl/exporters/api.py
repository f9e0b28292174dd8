from agilerl.exporters import export as export
