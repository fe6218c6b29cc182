"""The run folder: its name, its files, its lease and its lineage."""
