"""Read the settings and start training. The command line and `llmtrain.train` share this code."""
