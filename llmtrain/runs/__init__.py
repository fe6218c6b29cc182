"""The run folder: its name, its files, its write lock (`lease.py`) and its training histories (`lineage.py`)."""
