"""Run training as a Slurm job: write its script, and manage it in the queue."""
