"""Turn the paths in `data.train` and `data.val` into sources, each with its list of files.

`discovery` is the entry point. It calls `listing`, which uses `paths` to find the files and `selection` to choose which
of them are data. The result is a `source.Source`, which reads the files through `llmtrain.data.formats`.
"""
