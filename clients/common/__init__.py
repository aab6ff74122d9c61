"""What every layer uses: errors, text files, and references to users' code."""
