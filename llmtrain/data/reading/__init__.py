"""Reading the chunks of a source: in shuffled order, as a sample, or in search of known documents."""
