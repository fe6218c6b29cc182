"""`llmtrain plan`: estimate a run's cost and choose its parallel layout, without a GPU."""
