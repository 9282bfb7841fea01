"""The commands that work on this machine's images, with no coordinator."""

COMMANDS = ()
