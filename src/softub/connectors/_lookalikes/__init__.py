"""Packages with the names and interfaces of others. `softub run` puts a `for_` folder on the path.

What they share, and what is large, is in the modules beside those folders.
"""
