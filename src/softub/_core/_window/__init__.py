"""Load and store: windows, uncached access, and claims to their ranges."""
