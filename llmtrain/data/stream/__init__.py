"""Tokenise chunks into cache shards, shuffle their documents, pack them into rows, and mix the sources."""
