"""What the ServerApp does for a command: compare, train or forget."""
