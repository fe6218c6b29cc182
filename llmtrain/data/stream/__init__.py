"""From files to shuffled, packed and mixed sequences of tokens."""
