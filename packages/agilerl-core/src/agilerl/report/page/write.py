from agilerl.report.page import PageReporter as PageReporter
from agilerl.report.page import write_report as write_report
