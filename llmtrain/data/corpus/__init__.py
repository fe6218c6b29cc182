"""Record a run's data files and held-out documents, and handle files that have changed when the run resumes."""
