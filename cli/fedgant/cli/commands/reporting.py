"""The commands that show results."""

COMMANDS = ()
