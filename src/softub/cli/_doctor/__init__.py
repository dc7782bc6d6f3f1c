"""`softub doctor`."""
