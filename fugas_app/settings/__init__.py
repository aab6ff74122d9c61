"""What a user can ask for, and where those values come from."""
