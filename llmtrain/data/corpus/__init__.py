"""The record of a run's files and held-out documents, and what happens when the files change between starts."""
