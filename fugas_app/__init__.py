"""The Flower app and the `fugas` command. Its modules are not a public interface."""

__version__ = "0.1.0"
