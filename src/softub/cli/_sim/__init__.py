"""`softub sim`. This imports nothing, since a plain `sim run` starts without typer."""
