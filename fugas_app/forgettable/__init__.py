"""Forget a site of a user's own Flower app, which keeps its strategy, its loop and its task."""
