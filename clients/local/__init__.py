"""Training and measuring on one client. Nothing here knows Flower."""
