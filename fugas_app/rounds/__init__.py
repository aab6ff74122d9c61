"""The round loop, and the phases that it drives."""
