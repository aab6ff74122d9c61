"""Start Flower for a command, and make sure that it stops."""
