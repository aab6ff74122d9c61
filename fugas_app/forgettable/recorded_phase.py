"""A phase of a user's app as it runs: its model, its rounds, and each site's sum."""

import math
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Message

from clients.common.errors import InputError, cause_of, quoted
from clients.protocol.problems import NO_CLASS
from fugas_app.forgettable.app_metrics import loss_in, reported
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, as_numpy, read_named
from fugas_app.forgettable.packing import packed, unpacked
from fugas_app.forgettable.site_grid import two_nodes_claim
from fugas_app.store.files import sha256_of
from fugas_app.store.phase import Checkpoint, PhaseFolder, Row, Summary
from fugas_app.store.sum_files import SumFiles, drop_sums
from strategies import DEFAULT_METHOD, UNDO
from strategies.core.attribution import AdaptiveGain, Attribution
from strategies.core.contributions import MOMENTUM, TOLERANCE, Contributions
from strategies.core.replies import is_finite

GIVES_WAY = f"So {UNDO} will give way to {DEFAULT_METHOD}."


@dataclass
class RoundReplies:
    """What came back in a round, read before the strategy can change the replies."""

    arrays: dict[str, Arrays] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """For each site that was asked and failed, why."""
    started: float = field(default_factory=time.perf_counter)

    def expect(self, run: AppRun, messages: Sequence[Message]) -> None:
        """Note which sites are asked."""
        asked = (run.grid.sites.get(message.metadata.dst_node_id) for message in messages)
        self.missing = {found.site: "it did not answer" for found in asked if found}

    def take_in(self, run: AppRun, replies: Iterable[Message]) -> None:
        """Note each site's arrays and its number of samples."""
        for reply in replies:
            if not (found := run.grid.sites.get(reply.metadata.src_node_id)):
                continue
            if reply.has_error():
                self.missing[found.site] = cause_of(reply.error.reason)
                continue
            self.missing.pop(site := found.site, None)  # A site may choose to sit a round out.
            if records := list(reply.content.array_records.values()):
                if site in self.arrays:
                    raise InputError(two_nodes_claim(site))
                # Beside the model, a reply may hold such things as control variates.
                own = (r for r in records if run.summed.shapes.keys() <= r.keys())
                self.arrays[site] = as_numpy(next(own, records[0]))
                metrics, self.counts[site] = reported(reply, run.weight_key)
                if math.isfinite(loss := loss_in(metrics)):
                    self.losses[site] = loss
                run.note_update(found, self.counts[site])

    def row(self, sent: Arrays) -> Row:
        """Say who answered a round that began from the model `sent`, and what that cost."""
        return {
            "samples": round(sum(self.counts.values())),
            "clients": sorted(self.arrays),
            "bytes_sent": 2 * len(self.arrays) * sum(array.nbytes for array in sent.values()),
        }

    def mean_loss(self) -> float:
        """The sites' mean training loss, or 0 if they report none."""
        total = sum(self.counts[site] for site in self.losses)
        return sum(loss * self.counts[site] / total for site, loss in self.losses.items())


class RecordedPhase:
    """Books each round in the sites' sums, and stores the phase so that it can be resumed."""

    def __init__(
        self, run: AppRun, folder: PhaseFolder, arrays: Arrays, first: Arrays | None = None
    ) -> None:
        """`first` is the model before all training, if it is not yet the run's."""
        self.run, self.folder, self.arrays, self._first = run, folder, arrays, first
        self.rows: list[Row] = []
        self.sums: SumFiles | None = None
        self.attribution: Attribution | None = None
        self._warned = False

    @classmethod
    def finished(cls, run: AppRun, folder: PhaseFolder) -> "RecordedPhase":
        """Read a phase that has run to its end."""
        folder.weights()  # Refuses a damaged file.
        phase = cls(run, folder, read_named(folder.model))
        phase.rows = folder.rows()
        return phase

    def begin(
        self,
        parent: PhaseFolder | None,
        without: Collection[str] = (),
        keeps_momentum: bool = False,
    ) -> None:
        """Start from the sums of the model in `parent`, or with none from the initial model."""
        self.folder.discard()
        if not self.run.manifest.settings.record.sums:
            return
        inherited = parent.sums(cached=False) if parent else None
        if not self.run.summed.shapes:
            self._lose_sums("The model has no arrays of floats")
        elif parent is None or inherited is not None:
            spent = [name for name in inherited or () if name.startswith(MOMENTUM)]
            without = without if keeps_momentum else [*without, *spent]
            self._open(SumFiles.begin(self.folder.path, inherited, without, cached=False))

    def resume(self) -> dict[str, Any] | None:
        """Go on from the checkpoint, and return the state stored with it. None if it has none."""
        if (checkpoint := self.folder.checkpoint()) is None:
            return None
        stored = unpacked(checkpoint.memory)
        self.arrays, self.rows = stored["arrays"], checkpoint.rows
        for site in {site for row in self.rows for site in row["clients"]}:
            record = self.run.manifest.clients[site]  # Its samples may not have been saved yet.
            record.classes = record.classes or {NO_CLASS: 0}
        if (sums := self.folder.sums(cached=False)) is not None:
            sums.commit(len(self.rows))
            self._open(sums)
        return dict(stored["state"])

    def _open(self, sums: SumFiles) -> None:
        summed = self.run.summed
        record = Contributions(sums, summed.vector(self._first or self.run.initial()))
        self.sums, self.attribution = sums, Attribution(record, summed.vector(self.arrays))

    def _lose_sums(self, cause: str) -> None:
        self.sums = self.attribution = None
        drop_sums(self.folder.path)
        self.run.reporter.warn(f"{cause}, so what each site adds is not recorded. {GIVES_WAY}")

    def _fault_in(self, replies: RoundReplies, new: Arrays) -> str | None:
        models = {f"the reply of site {quoted(s)}": arrays for s, arrays in replies.arrays.items()}
        for whose, arrays in (models | {"the new model": new}).items():
            if name := self.run.summed.mismatch(arrays):
                return f"In {whose}, the array {quoted(name)} is missing or has another shape"
            if not all(is_finite(arrays[name]) for name in self.run.summed.shapes):
                return f"There is NaN or infinity in {whose}"
        return None if replies.arrays else "The model changed in a round that no site answered"

    def add_round(
        self,
        replies: RoundReplies,
        new: Arrays | None,
        stateful: bool = False,
        adaptive: AdaptiveGain | None = None,
    ) -> Row:
        """Book a round that led to the model `new`, or that changed nothing. Returns its row."""
        row = replies.row(self.arrays)
        if replies.missing:
            row["missing"] = replies.missing
        if self.attribution and new is not None and (fault := self._fault_in(replies, new)):
            self._lose_sums(fault)
        if self.attribution and new is not None:
            summed = self.run.summed
            start, result = summed.layers(self.arrays), summed.vector(new)
            ends = {site: summed.layers(arrays) for site, arrays in replies.arrays.items()}
            fit, decay = self.attribution.add_round(
                start, ends, replies.counts, result, stateful, adaptive
            )
            row |= {"decay": decay, "unattributed": self.attribution.unattributed(result)}
            if not fit.by_samples:
                row["own_weighting"] = True
            self._warn_of_gap(row["unattributed"])
        self.arrays = self.arrays if new is None else new
        row |= {"ended": time.time(), "seconds": time.perf_counter() - replies.started}
        self.rows.append(row)
        return row

    def _warn_of_gap(self, share: float) -> None:
        if share > TOLERANCE and not self._warned:
            self._warned = True
            self.run.reporter.warn(
                f"The sites' sums do not account for {share:.0%} of what the model has learnt, "
                f"since the steps of {type(self.run.strategy).__name__} are not weighted sums of "
                f"the sites' updates. {GIVES_WAY}"
            )

    def save(self, state: dict[str, Any]) -> None:
        """Store the rounds so far, with the `state` that a resumed phase needs."""
        names = self.sums.names() if self.sums is not None else ()
        memory = packed({"arrays": dict(self.arrays), "state": state})
        self.folder.write_checkpoint(Checkpoint([], memory, self.rows, summed=names))
        if self.sums is not None:
            self.sums.commit(len(self.rows))

    def finish(
        self,
        account: Sequence[str] = (),
        undone: Collection[str] = (),
        diverged: str | None = None,
        replayed: bool = False,
        unseen_rounds: int = 0,
    ) -> None:
        """Store the model, and mark the phase as finished."""
        folder, rows = self.folder, self.rows
        if self.attribution:
            self.attribution.finish()
        folder.write_rows(rows)
        self.run.summed.write(folder.model, self.arrays)
        summary = Summary(
            rounds=len(rows) + unseen_rounds,
            seconds=sum(row["seconds"] for row in rows),
            audit_seconds=0,
            samples=sum(row.get("samples", 0) for row in rows),
            bytes_sent=sum(row["bytes_sent"] for row in rows),
            account=tuple(account),
            diverged=diverged,
            replayed=replayed,
            undone=tuple(undone),
            summed=tuple(self.sums.names()) if self.sums is not None else (),
            sha256=sha256_of(folder.model),
        )
        folder.finish(summary)
        if self.sums is not None:
            self.sums.commit(len(rows))
