"""Results as people see them: the page, the workbook and the curves."""
