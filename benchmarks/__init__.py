"""softub beside its peers: run `python -m benchmarks` from the repository root.

`rows` is the table of comparisons, and `contenders` has one module for each thing measured.
The peers' own interpreter imports this package too, so it depends on the standard library only.
"""
