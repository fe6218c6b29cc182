"""From settings to a finished run: what the command line and `llmtrain.train` share."""
