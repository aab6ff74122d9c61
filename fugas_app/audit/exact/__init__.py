"""What can be said of an exact head: its verdict, its receipt's limits, and its verification."""
