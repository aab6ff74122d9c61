"""The Flower app and the `fugas` command. Only the names in ``__all__`` are public."""

from fugas_app.offline import shield_ray

__all__ = ["__version__", "shield_ray"]
__version__ = "0.1.0"
