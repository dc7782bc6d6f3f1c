"""What puts softub under other programs. It uses only softub's public names."""
