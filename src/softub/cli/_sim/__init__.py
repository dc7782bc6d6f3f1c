"""`softub sim`."""
