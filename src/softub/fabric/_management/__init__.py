"""What the UBFM and the nodes say to each other, in bytes."""
