"""Muon or another optimizer for the blocks' matrices, AdamW for the rest, and their schedule."""
