"""Single data files: what they are, and how to open them."""
