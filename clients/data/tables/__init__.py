"""Tables: from a file's cells to the numbers that a model takes."""
