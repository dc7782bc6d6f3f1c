"""Capture files, the ports that go into them, and the Wireshark dissector that reads them."""
