"""Anyone's logs as runs.

`sources` turns a path or a value into a `Table`, with a module of `formats` for each tool's
folders. `steps` reads that as runs to a target, `final_losses` as runs of a fixed budget, or
`curves` as loss curves. Whatever they decide on the way, they add to the table's notes.
"""
