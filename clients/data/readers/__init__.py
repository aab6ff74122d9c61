"""Readers for each kind of source that a site can name, and the choice among them."""
