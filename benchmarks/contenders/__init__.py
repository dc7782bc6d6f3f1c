"""One module for each thing measured.

A module offers `Contender`s for the table of rows. Every sample runs in fresh processes, and
where those are Python the module is also their program.
"""
