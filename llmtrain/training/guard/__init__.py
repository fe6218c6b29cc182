"""Skip gradient spikes, and roll back after a divergence."""
