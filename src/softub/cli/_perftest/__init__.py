"""`softub perf`."""
