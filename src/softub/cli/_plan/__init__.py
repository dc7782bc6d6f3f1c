"""`softub plan`."""
