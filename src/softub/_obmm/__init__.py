"""The keeper of an OBMM host, which does for libobmm what the kernel module does on hardware."""
