"""The rows of a comparison's results, worked out from what its folder stores."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fugas_app.audit import measures
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.exact_head import VERDICT, head_phases
from fugas_app.audit.paper_figures import printed_figures
from fugas_app.audit.probes import caveats, figures
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.verdict import Verdict, judge
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.requests import title_of
from fugas_app.store.files import read_stored
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import SeedRecord
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder, Row, SeedFolder, Summary
from fugas_app.store.shadows import read_scores
from fugas_app.store.tensors import read_model
from strategies import EXACT, RETRAIN

ORIGINAL = "original"
NEARLY = 0.01


def cost(summaries: list[Summary]) -> Row:
    """Add up the samples, time, rounds and bytes of the phases that led to a stage."""
    columns = {"samples_processed": "samples"}
    columns |= {name: name for name in ("seconds", "rounds", "bytes_sent", "bytes_stored")}
    return {c: sum(getattr(summary, name) for summary in summaries) for c, name in columns.items()}


def rounds_to_regain(rows: Sequence[Row], aim: float | None) -> Row:
    """Find the first measured round from which accuracy stays at `aim`, or just short of it."""
    regained = None
    for number, row in enumerate(rows if aim is not None else (), start=1):
        if "accuracy" in row:
            regained = (regained or number) if row["accuracy"] + NEARLY >= aim else None
    return {"rounds_to_regain": regained} if regained else {}


@dataclass(frozen=True)
class Finding:
    """One row of results.csv, with the evidence that it was worked out from."""

    row: Row
    evidence: Evidence


class SeedAudit:
    """The audit of every model that one request of one seed has led to."""

    def __init__(self, out: Path, manifest: Manifest, record: SeedRecord) -> None:
        self.manifest, self.record = manifest, record
        self.folder = SeedFolder(out, record.seed, record.request)
        self.target = record.target or RequestSpec(clients=manifest.settings.forget)
        self._groups = measures.class_groups(record.profiles)
        self._known: dict[tuple[Path, bool], Evidence] = {}

    def _evidence(self, phase: PhaseFolder, stage: str) -> Evidence | None:
        if not phase.done:
            return None
        second = PhaseFolder(self.folder.second_retrain / stage)
        key = phase.path, second.done
        if key not in self._known:
            reference = second.scores() if second.done and second.path != phase.path else None
            shadows = read_scores(phase, self.manifest.settings.audit.shadows)
            self._known[key] = Evidence(phase.scores(), self._groups, reference, shadows)
        return self._known[key]

    def baselines(self, stage: str) -> Baselines:
        """Return the models by which a stage is judged.

        Retrain goes through the later stages too, so that like is compared with like.
        """
        original = self._evidence(self.folder.original, STAGES[0])
        assert original is not None
        folders = (self.folder.method(RETRAIN), self.folder.second_retrain)
        retrain, second = (self._evidence(PhaseFolder(f / stage), stage) for f in folders)
        return Baselines(
            original, retrain, second, starts_clean=self.manifest.settings.starts_clean
        )

    def phases(self, label: str) -> dict[str, PhaseFolder]:
        """Return the folders of a method's stages by name, whether or not they have run."""
        if label == ORIGINAL:
            return {ORIGINAL: self.folder.original}
        if label == EXACT:
            return head_phases(self.folder)
        return {stage: PhaseFolder(self.folder.method(label) / stage) for stage in STAGES}

    def finished(self, label: str) -> bool:
        """Tell whether a method has run all its planned stages, or has ended by diverging."""
        settings = self.manifest.settings
        planned = {"recovered": settings.recover.rounds, "returned": settings.return_.rounds}
        for stage, phase in self.phases(label).items():
            if planned.get(stage, 1) and (not phase.done or phase.summary().diverged):
                return phase.done
        return True

    def findings(self, label: str) -> Iterator[Finding]:
        """Measure and judge each finished stage of a method."""
        summaries, course = [], list[Row]()
        trusted = trusts_canaries([m.name for m in self.manifest.methods if m.label == label])
        for stage, phase in self.phases(label).items():
            like = STAGES[0] if stage == ORIGINAL else stage
            if (evidence := self._evidence(phase, like)) is None:
                continue
            summaries.append((self.folder.pretraining if label == ORIGINAL else phase).summary())
            baselines = replace(self.baselines(like), trusts_canaries=trusted)
            relapse = PhaseFolder(phase.path.with_name(RELAPSE))
            recovers = self.manifest.settings.recover.rounds
            probed = stage == ("recovered" if recovers else "unlearned")
            relapsed = self._evidence(relapse, like) if probed else None
            row = self._heading(label, stage)
            row |= figures(evidence, baselines.original, relapsed) | cost(summaries)
            row |= self._similarity_to_retrain(phase, evidence, baselines, like)
            if baselines.retrain and stage != ORIGINAL:
                course += phase.rows()
                aim = self.baselines(STAGES[0]).retrain
                row |= rounds_to_regain(course, aim.accuracy.value if aim else None)
            row["audit_seconds"] = summaries[-1].audit_seconds
            if relapsed:
                row["audit_seconds"] += relapse.summary().seconds + relapse.summary().audit_seconds
            if any(summary.told_poison for summary in summaries):
                row["told_poison"] = 1
            row["status"] = "diverged" if summaries[-1].diverged else "finished"
            audit = self.manifest.settings.audit
            verdict = judge(
                evidence, baselines, audit.max_accuracy_drop, relapsed, audit.max_loss_rise
            )
            if summaries[-1].diverged:
                last = row["last_finite_round"] = summaries[-1].rounds
                verdict = Verdict("damaged", f"It diverged; its last finite round is {last}.")
            if stage != "returned":  # The data is back by then, so there is nothing to judge.
                row |= {"verdict": verdict.word, "reason": verdict.reason}
            yield Finding(row, evidence)

    def _similarity_to_retrain(
        self, phase: PhaseFolder, evidence: Evidence, baselines: Baselines, stage: str
    ) -> dict[str, Any]:
        if (retrain := baselines.retrain) is None:
            return {}
        models = (phase.model, PhaseFolder(self.folder.method(RETRAIN) / stage).model)
        values = {
            "js_to_retrain": evidence.divergence(retrain),
            "js_noise_floor": retrain.divergence(baselines.second),
            "weight_cosine": measures.weight_cosine(*(read_model(m, True) for m in models)),
        }
        if pair := evidence.outputs_beside(retrain):
            values["output_cosine"] = measures.output_cosine(*pair)
        return {name: value for name, value in values.items() if value is not None}

    def all_findings(self) -> list[Finding]:
        """Measure and judge the original model, and each finished stage of every method."""
        labels = [ORIGINAL, *(method.label for method in self.manifest.methods)]
        found = [finding for label in labels for finding in self.findings(label)]
        return [*found, *self._exact_findings()]

    def _exact_findings(self) -> Iterator[Finding]:
        """An exact head has its accuracy and its cost, and a verdict that needs no probe."""
        for stage, phase in self.phases(EXACT).items():
            if not phase.done:
                continue
            evidence = Evidence(phase.scores())
            row = self._heading(EXACT, stage) | figures(evidence, evidence, None)
            row |= cost([phase.summary()]) | {"status": "finished"}
            if stage != ORIGINAL:
                row |= read_stored(
                    phase.path.with_name(VERDICT), lambda p: json.loads(p.read_bytes())
                )
            yield Finding(row, evidence)

    def _heading(self, label: str, stage: str) -> Row:
        row: Row = {"seed": self.record.seed, "method": label, "stage": stage}
        row["request"] = title_of(self.target)
        row |= printed_figures(self.manifest.settings, label, stage)
        return row | ({"step": self.record.request} if self.manifest.settings.then else {})

    def warnings(self) -> Iterator[str]:
        """Yield a sentence for each reason that a probe can see little in this seed."""
        if not self.folder.original.done:
            return
        for caveat in caveats(self.baselines(STAGES[0])):
            which = f", {title_of(self.target)}" if self.record.request else ""
            yield f"Seed {self.record.seed}{which}: {caveat}"
