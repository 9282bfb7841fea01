"""report.xlsx: the report's figures as sheets, with charts that the spreadsheet draws itself."""
