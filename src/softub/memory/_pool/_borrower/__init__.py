"""A borrower: reserving and finding regions, and their reads, writes, atomics and windows."""
