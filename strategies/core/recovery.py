"""Recovery that does not walk back to the model that knew the data."""

from strategies.core.fedavg import Continue
from strategies.core.geometry import guarded_mean
from strategies.core.updates import RoundUpdates, Vector


class GuardedRecovery(Continue):
    """FedAvg, with updates that lead back to `original` turned aside (Pan et al., 2025)."""

    averages_only = False

    def server_settings(self) -> None:
        """Momentum would carry the model back past the guard."""
        return None

    def step(self, updates: RoundUpdates) -> Vector:
        away = self.layout.vector(self.current) - self.layout.vector(self.original)
        step, updates.notes["guarded"] = guarded_mean(updates.retained, away)
        return step
