"""A single data file: opening it, downloading it, and noticing that it has changed."""
