"""`softub fabric`."""
