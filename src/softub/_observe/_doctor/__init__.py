"""Finding what is wrong with a machine, and with its running devices and fabrics."""
