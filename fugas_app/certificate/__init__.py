"""The certificate for the one who asked: one page in plain words, and its signed copy."""
