"""Turn the paths in `data.train` and `data.val` into sources, each with its list of files.

`discovery` is the entry point. It calls `listing`, which finds the files with `paths` and picks out the data files with
`selection`. The result is a `source.Source`, which reads the files through `llmtrain.data.formats`.
"""
