"""The published experiments: each one's settings, its results, and the page made from them."""
