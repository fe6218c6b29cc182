"""Optimizers and schedules. Muon or another optimizer updates the blocks' matrices, and AdamW updates the rest."""
