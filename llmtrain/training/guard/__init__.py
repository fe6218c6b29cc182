"""The guard, which skips steps with a gradient spike and rolls back after a divergence."""
