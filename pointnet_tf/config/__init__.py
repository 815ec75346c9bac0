"""The settings of each command. Every setting is a keyword argument in Python and a flag of the same name."""
