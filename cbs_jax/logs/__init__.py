"""Anyone's logs as runs.

`sources` turns a path or a value into a `Table`, with a module of `formats` for each tool.
`steps` reads that as runs to a target, and `final_losses` as runs of a fixed budget. `curves` reads
it as loss curves, `figures` checks their sizes, and `outcomes` judges them. What they decide on the
way goes into its notes. `callback` reads our own reports, which leave nothing to decide.
"""
