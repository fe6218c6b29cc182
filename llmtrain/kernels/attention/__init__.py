"""Attention over packed documents: one interface, several backends, and a probe that chooses among them."""
