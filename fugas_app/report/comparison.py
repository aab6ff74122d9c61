"""The report of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from clients.common.errors import quoted, quoted_list
from clients.protocol.run_setup import Trigger
from fugas_app.audit.comparison_audit import ORIGINAL, Finding, SeedAudit
from fugas_app.report import attack_figures, curves, outcome_figures, tables
from fugas_app.report.figure_style import Drawing, draw_all, method_styles
from fugas_app.report.outcome_figures import mix_figure, samples_figure
from fugas_app.report.page import PageSection, verdict_key, write_page
from fugas_app.report.results import Line, lines_of, summary_table, with_headings
from fugas_app.settings.name_checks import display_names
from fugas_app.settings.requests import title_of
from fugas_app.store.files import write_whole
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import staged_rows
from strategies import EXACT, METHODS, RETRAIN, TRUSTED_METHODS

_HEADLINE = ("accuracy", "loss", "asr", "trigger_accuracy", "tracer_z", "canary_z")
_DETAILS = {
    "U-LiRA, with 95% intervals": {
        "ulira_auc": "AUC",
        "ulira_tpr_at_1pct": "TPR at 1%",
        "retained_ulira_auc": "AUC on data that stays",
        "retained_ulira_tpr_at_1pct": "Its TPR at 1%",
        "shadow_error": "The shadows' held-out error",
    },
    "The tracer": {
        "tracer_z": "z",
        "tracer_p": "p",
        "tracer_share": "Share of the trace left",
        "tracer_share_bound": "At most (95%)",
        "relapse_tracer_z": "z after relapse",
    },
    "The canaries": {
        "canary_z": "z",
        "canary_p": "p",
        "canary_share": "Share of the trace left",
        "canary_share_bound": "At most (95%)",
        "relapse_canary_z": "z after relapse",
        "quantised_canary_z": "z at 4 bits",
    },
    "Losses, and what the model can recite": {
        "worst_loss": "Worst client's loss",
        "forget_loss": "On forgotten data",
        "relapse_forget_loss": "After relapse",
        "unseen_loss": "On unseen data like it",
        "forget_rmse": "RMSE on forgotten data",
        "unseen_rmse": "RMSE on unseen data",
        "exact_memorisation": "Exact memorisation",
        "extraction_strength": "Extraction strength",
        "min_k_auc": "Min-K% AUC",
    },
    "Membership attacks and relapse": {
        "mia_auc": "Loss AUC",
        "mia_auc_low": "95% from",
        "mia_auc_high": "to",
        "mia_tpr_at_1pct": "TPR at 1%",
        "rmia_auc": "RMIA AUC",
        "classifier_auc": "Classifier AUC",
        "relapse_asr": "ASR after relapse",
    },
    "Accuracy, and similarity to Retrain": {
        "worst_accuracy": "Worst client",
        "forget_accuracy": "On forgotten data",
        "unseen_accuracy": "On unseen data like it",
        "f_acc": "F-Acc",
        "c_acc": "C-Acc",
        "r_acc": "R-Acc",
        "js_noise_floor": "JS noise floor",
        "weight_cosine": "Weight cosine",
        "output_cosine": "Output cosine",
    },
    "Cost, counted from the request": {
        "seconds": "Seconds",
        "rounds": "Rounds",
        "rounds_to_regain": "To regain Retrain's accuracy",
        "samples_processed": "Samples",
        "bytes_sent": "Bytes sent",
        "bytes_stored": "Bytes of history",
    },
}


def _detail(lines: Sequence[Line], headings: Mapping[str, str]) -> list[list[str]]:
    used = [column for column in headings if any(line.values(column) for line in lines)]
    cells = ([*map(line.cell, used)] for line in lines)
    return with_headings(lines, [*map(headings.__getitem__, used)], cells) if used else []


def _verdicts(lines: Sequence[Line]) -> list[list[str]]:
    """One row per verdict that a stage got, with the reason of the first seed that got it."""
    several = any(len(line.rows) > 1 for line in lines)
    pairs = [(line, word) for line in lines for word in line.verdicts()]
    cells = []
    for line, word in pairs:
        rows = [row for row in line.rows if row.get("verdict") == word]
        seeds = [", ".join(dict.fromkeys(str(row["seed"]) for row in rows))] if several else []
        cells.append([word, *seeds, rows[0]["reason"]])
    why = ["Seeds", "First seed's reason"] if several else ["Reason"]
    return with_headings([line for line, _ in pairs], ["Verdict", *why], cells)


def _continuations(findings: Sequence[Finding], names: Mapping[str, str]) -> Iterator[PageSection]:
    """For the first seed and request: each prompt, with every model's continuation below it."""
    first = findings[0].row["seed"], findings[0].row["request"]
    tables: dict[tuple[str, str], list[list[str]]] = {}
    for finding in (f for f in findings if (f.row["seed"], f.row["request"]) == first):
        method, stage = finding.row["method"], finding.row["stage"]
        model = names.get(method, method) + (
            "" if stage in (ORIGINAL, "unlearned") else f", {stage}"
        )
        shown = [
            c for tally in finding.evidence.scores.tallies.values() for c in tally.continuations
        ]
        for start, truth, guess in dict.fromkeys(shown):
            opening = [["Prompt", start], ["the true text", truth]]
            tables.setdefault((start, truth), opening).append([model, guess])
    if tables:
        text = "How each model goes on from the start of a text to forget, by its first guesses."
        yield PageSection("What the models recite", [text], list(tables.values())[:6])


def _drawings(
    manifest: Manifest,
    audits: Sequence[SeedAudit],
    findings: Sequence[Finding],
    lines: Sequence[Line],
) -> Iterator[Drawing]:
    def means(method: str) -> dict[str, float | None]:
        first = next((line for line in lines if line.method == method), None)
        return {key: first.mean(key) for key in _HEADLINE} if first else {}

    names = display_names(manifest.settings)
    first = audits[0]
    lines = [line for line in lines if line.method != EXACT]  # It has no rounds, and no probes.
    if manifest.settings.then:  # The figures show a sequence's last request.
        last = max(line.rows[0]["step"] for line in lines)
        audits = [audit for audit in audits if audit.record.request == last]
        lines = [line for line in lines if line.rows[0]["step"] == last]
    shown = (audits[0].record.seed, title_of(audits[0].target))
    findings = [f for f in findings if (f.row["seed"], f.row["request"]) == shown]
    labels = list(dict.fromkeys(line.method for line in lines))
    over = {m.label for m in manifest.methods if m.name in METHODS and m.strategy.starts_over}
    over.add(ORIGINAL)
    method_curves = [
        curves.Curve(
            names.get(name, name),
            curves.aligned([staged_rows(audit.phases(name)) for audit in audits]),
            {} if name in over else means(ORIGINAL),
        )
        for name in labels
    ]
    styles = method_styles(labels, names)
    record = audits[0].record
    counts = {profile.client: profile.keep | profile.forget for profile in record.profiles}
    yield (
        "work",
        "Client work against per-sample leak",
        "Lower left is better, and the dotted line is no leak. A bar is a 95% interval, a hollow "
        "mark a method before recovery, and a ring a damaged model.",
        lambda: attack_figures.work_figure(lines, styles),
    )
    yield (
        "ulira",
        "U-LiRA",
        f"Seed {record.seed}, after unlearning. On the left, Retrain is the floor. On the right, a "
        "curve clearly above Retrain's means that the method exposes people who stay.",
        lambda: attack_figures.ulira_figure(findings, styles),
    )
    yield (
        "rounds",
        "Accuracy and ASR by round",
        "Means over seeds. Dotted lines are Retrain's values. A method has only hidden a "
        "backdoor if ASR falls while trigger accuracy stays below its dotted line.",
        lambda: curves.progress_figure(method_curves, means(RETRAIN)),
    )
    yield (
        "loss",
        "The loss by round",
        curves.LOSS_CAPTION,
        lambda: curves.loss_figure(method_curves),
    )
    yield (
        "tracer",
        "The tracer by round",
        curves.TRACER_CAPTION,
        lambda: curves.tracer_figure(method_curves),
    )
    yield (
        "canaries",
        "The canaries by round",
        curves.CANARY_CAPTION,
        lambda: curves.tracer_figure(method_curves, "canary_z"),
    )
    yield (
        "tradeoff",
        "Forgetting against utility",
        "The aim is Retrain, the star. A hollow mark is a method before recovery.",
        lambda: outcome_figures.tradeoff_figure(lines, styles),
    )
    yield (
        "norms",
        "Gradient norms",
        "The forgetting clients' mean update, on a log scale. An unbounded loss makes it explode.",
        lambda: curves.norms_figure(method_curves, [styles[name] for name in labels]),
    )
    yield (
        "angles",
        "Conflict with the retained clients",
        "The angle to the retained clients' updates, before and after the server's projection: "
        "their mean and range. Above 90°, a step works against that client.",
        lambda: curves.angles_figure(method_curves),
    )
    yield (
        "radar",
        "Utility, privacy and time",
        "After recovery. Each axis runs from 0 to 1, and outward is better. Like Retrain is "
        "1 − JS / ln 2, privacy is 1 − 2 |AUC − ½|, and time saved is against the slowest method.",
        lambda: outcome_figures.radar_figure(lines, styles),
    )
    yield (
        "roc",
        "Membership attacks",
        f"Seed {record.seed}, after unlearning. A curve far from Retrain's, on either side, is a "
        "leak.",
        lambda: attack_figures.roc_figure(findings, styles),
    )
    stages = {names.get(name, name): next(iter(first.phases(name).values())) for name in labels}
    yield (
        "landscape",
        "The loss landscape",
        f"Seed {first.record.seed}, after unlearning: the training loss along two random "
        "directions, in which each filter is as long as the model's own. The cross is the model.",
        lambda: outcome_figures.landscape_figure(stages),
    )
    yield (
        "classes",
        "Each client's classes",
        f"Seed {record.seed}, by true label, for up to 30 clients. Forgetting clients are in red.",
        lambda: mix_figure(counts, manifest.form.classes, audits[0].target.clients),
    )
    yield (
        "samples",
        "Sample images",
        _aim_of(record.trigger) if record.trigger else "",
        lambda: samples_figure(audits[0].folder.pictures),
    )


def _aim_of(trigger: Trigger) -> str:
    if trigger.target is None:
        return f"The trigger calls up the class {trigger.shift} places after the true one."
    return f"The trigger calls up the class {quoted(trigger.target)}."


def write_comparison_report(
    out: Path,
    manifest: Manifest,
    audits: Sequence[SeedAudit],
    findings: Sequence[Finding],
    warnings: Sequence[str],
) -> list[Path]:
    """Write report.html, its tables and its figures. Returns the figures' PNG files."""
    settings = manifest.settings
    lines = lines_of((finding.row for finding in findings), display_names(settings))
    summary = summary_table(lines)
    write_whole(out / "results.md", tables.markdown(summary))
    write_whole(out / "results.tex", tables.latex(summary))
    caveats = ["A verdict is evidence, not a guarantee."]
    if RETRAIN not in (line.method for line in lines):
        caveats.append(
            "Retrain was not run, so the data to forget is compared only with its clients' "
            "held-out data. The audit cannot know what a model that never saw it would do."
        )
    if settings.canaries.count:
        caveats.append(
            "Canaries count in the verdicts only for whole clients, and only under "
            f"{', '.join(TRUSTED_METHODS)}. Other methods treat them unlike ordinary data."
        )
    if settings.audit.shadows:
        caveats.append(
            "U-LiRA judges a method over shadow trainings like this one, and not this one model."
        )
    elif not (settings.leaves_traces or manifest.form.has_classes):
        caveats.append("There is no tracer and no canary, so much that was memorised goes unseen.")
    elif not settings.leaves_traces:
        caveats.append(
            "There is no tracer. A backdoor can be gone while much of what the model memorised of "
            "ordinary samples remains, and the membership attacks see only a part of that."
        )
    if EXACT in (line.method for line in lines):
        caveats.append(
            "The exact head is another model, solved on the same data with nothing planted in it."
        )
    details = {title: _detail(lines, headings) for title, headings in _DETAILS.items()}
    several = any(len(line.rows) > 1 for line in lines)
    spread = ["Mean ± standard deviation over the runs."] if several else []
    if settings.audit.shadows:
        spread.append("In brackets: a run's 95% interval, with its ends averaged over the runs.")
    sections = [
        PageSection("Results", spread, [summary]),
        PageSection("Why each verdict was given", caveats, [_verdicts(lines)]),
        *_continuations(findings, display_names(settings)),
        verdict_key(),
        *(PageSection(title, (), [d], folded=True) for title, d in details.items() if d),
    ]
    pictures = draw_all(out / "figures", _drawings(manifest, audits, findings, lines))
    data, clients = settings.data, len(audits[0].record.profiles)
    source = Path(data.path).name if data.path else f"{data.name}, {data.split} split"
    lead = (
        f"{source}: {settings.task}, {clients} clients, {settings.train.rounds} training rounds. "
        "Forgetting: "
        f"{quoted_list({title_of(audit.target) for audit in audits})}. "
        f"Seeds: {', '.join(dict.fromkeys(str(audit.record.seed) for audit in audits))}."
    )
    write_page(out, manifest, lead, warnings, sections, pictures)
    return [picture.png for picture in pictures]
