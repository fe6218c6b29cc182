"""Read and write Hugging Face model folders, without importing `transformers`."""
