"""The run folder: its name, its files and its lease."""
