"""`softub demo`."""
