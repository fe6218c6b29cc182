"""A run's sources as its folder records them, and how they change between starts."""
