"""Read the chunks of a source: in shuffled order, as a sample, or to find documents by hash."""
