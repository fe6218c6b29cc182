"""The held-out documents, and the sequences that the validation loss is measured on."""
