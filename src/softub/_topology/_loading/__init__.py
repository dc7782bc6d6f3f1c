"""Reading topologies from short forms and TOML files."""
