"""`fugas-undo` for a user's app: take the leavers' sums back, and repair with its train handler."""

import copy
import math
from collections.abc import Callable, Collection

from flwr.serverapp.strategy import FedAvg, Strategy

from clients.common.errors import quoted, quoted_list
from fugas_app.errors import RunError
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, as_numpy, as_record
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase, RoundReplies
from fugas_app.forgettable.strategy_state import set_attributes
from fugas_app.forgettable.training import finished_rows, last_settings
from fugas_app.store.integrity import current_phase
from fugas_app.store.phase import PhaseFolder
from strategies.core.contributions import Contributions
from strategies.core.layout import Layout
from strategies.core.take_back import PIECES, TakeBack
from strategies.core.updates import Vector, single_threaded

RELAPSE_ROUNDS = 3
RIDGE = 1.5
"""Lower than `FugasUndo`'s, which took back too much from sites with more samples than inputs."""


def repair_rounds(trained: int) -> int:
    """The root of the training's rounds, but at most a fifth of them, and enough for the pieces."""
    return max(min(math.ceil(math.sqrt(trained)), trained // 5), PIECES + 1)


def require_a_model(has_model: bool, missing: dict[str, str], answered: int) -> None:
    """Stop a request at a round that gave no model, or that most sites failed."""
    if has_model and answered >= len(missing):
        return
    details = "; ".join(f"site {quoted(site)}: {why}" for site, why in list(missing.items())[:5])
    cause = details or "the strategy gave no model. Does it need more sites than are left?"
    raise RunError(f"a round of the request failed ({cause}).")


class Undoing:
    """Unlearns the `leaving` sites from the current model, by its record of sums."""

    def __init__(
        self, run: AppRun, arguments: StartArguments, leaving: Collection[str], last_round: int
    ) -> None:
        self._run, self._arguments = run, arguments
        self._leaving, self._last_round = leaving, last_round
        self._parent = current_phase(run.out, run.manifest)
        rows = finished_rows(run)
        self.rounds = repair_rounds(len(rows))
        # A short repair is steadier without a server optimizer. But a strategy that chooses among
        # the updates, as Krum does, must go on doing so.
        chooses = any(row.get("own_weighting") for row in rows)
        self._aggregator: Strategy = (
            run.strategy if chooses else FedAvg(weighted_by_key=run.weight_key)
        )

    def _record(self) -> Contributions | None:
        if (sums := self._parent.sums(cached=False)) is None:
            return None
        return Contributions(sums, self._run.summed.vector(self._run.initial()))

    def obstacle(self) -> str | None:
        """Say why the sums cannot be taken back, if they cannot."""
        if (record := self._record()) is None:
            return "There was no record of what each site added"
        if record.unattributed(self._run.summed.vector(self._run.current())) is not None:
            return "The sites' sums did not add up to the model"
        return None

    @property
    def is_needless(self) -> bool:
        """Whether the record shows that none of the leaving sites is in the model."""
        record = self._record()
        return record is not None and not any(site in record for site in self._leaving)

    def _train_once(self, arrays: Arrays, number: int) -> tuple[RoundReplies, Arrays]:
        """A round as the training's round of that number was, but with no momentum."""
        run, settings = self._run, last_settings(self._run)
        run.reset_strategy()
        set_attributes(run.strategy, settings["strategy"])
        config = copy.deepcopy(self._arguments.train_config)
        config.update(settings["train"])
        replies, number = RoundReplies(), max(number, 1)
        with run.without_waiting_for_leavers():
            messages = list(
                run.strategy.configure_train(number, as_record(arrays), config, run.grid)
            )
        replies.expect(run, messages)
        received = run.grid.send_and_receive(messages, timeout=self._arguments.timeout)
        replies.take_in(run, received)
        new = self._aggregator.aggregate_train(number, received)[0]
        require_a_model(new is not None, replies.missing, len(replies.arrays))
        assert new is not None
        return replies, as_numpy(new)

    def _take_back(self, phase: RecordedPhase) -> Vector:
        """Take out the first piece, and return what each further piece adds to the model."""
        summed, record = self._run.summed, self._record()
        assert record is not None
        assert phase.attribution is not None
        layers = summed.layers(phase.arrays)
        layout = Layout((True,) * len(layers))
        with single_threaded():
            undoing = TakeBack(record, self._leaving, layout, layers, summed.transposed(), RIDGE)
            undoing.book(phase.attribution.record)
        phase.arrays = summed.with_vector(phase.arrays, undoing.first_model)
        phase.stop_warning()  # The sums are ahead of the model until the last piece is back.
        return undoing.piece

    def _repair(self, phase: RecordedPhase, rounds: int, piece: Vector) -> None:
        """Add this many rounds to the phase. The phase's first ones each take a piece back."""
        summed = self._run.summed
        for left in reversed(range(rounds)):
            replies, new = self._train_once(phase.arrays, self._last_round - left)
            if not left and not summed.mismatch(new):
                # Half a step at the end averages out the swing between rounds.
                middle = (summed.vector(new) + summed.vector(phase.arrays)) / 2
                new = summed.with_vector(new, middle)
            row = phase.add_round(replies, new)
            row["round"] = len(phase.rows)
            row.pop("unattributed", None)
            if phase.attribution is None:
                return
            if len(phase.rows) < PIECES:
                piece = piece * (1 - row["decay"])  # It decays with the model that still holds it.
                phase.arrays = summed.with_vector(new, summed.vector(new) + piece)

    def run(self, folder: PhaseFolder, is_harmed: Callable[[Arrays], bool]) -> RecordedPhase:
        """Take the sums back and repair, twice as long if the model `is_harmed` after that."""
        run = self._run
        phase = RecordedPhase(run, folder, run.current())
        phase.begin(self._parent, without=self._leaving)
        if self.is_needless:
            phase.finish(["By the record, the data added nothing to this model."])
            return phase
        self._repair(phase, self.rounds, piece := self._take_back(phase))
        if phase.attribution is not None and is_harmed(phase.arrays):
            self._repair(phase, self.rounds, piece)
        if phase.attribution is not None:
            counts = {site: sum(r.classes.values()) for site, r in run.manifest.clients.items()}
            phase.attribution.record.balance(run.summed.vector(phase.arrays), counts)
        account = [
            f"What site {quoted_list(self._leaving)} alone added was taken back, by its record.",
            f"The app's train handler then repaired the model for {len(phase.rows)} rounds.",
        ]
        phase.finish(account, undone=self._leaving)
        return phase

    def trained_on(self, arrays: Arrays) -> Arrays:
        """The model after a few more rounds, in which data that was only hidden would return."""
        for number in range(self._last_round - RELAPSE_ROUNDS, self._last_round):
            arrays = self._train_once(arrays, number + 1)[1]
        return arrays
