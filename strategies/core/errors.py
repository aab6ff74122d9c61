"""Why a round can end without a new model."""


class RoundError(RuntimeError):
    """A round cannot be completed. The model from before it still stands."""


class DivergedError(RoundError):
    """The weights left the range of floating-point numbers."""
