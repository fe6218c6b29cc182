"""From the paths in `data.train` and `data.val` to lists of files."""
