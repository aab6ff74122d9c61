"""The figures of what membership attacks find."""

from collections.abc import Callable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullFormatter

from fugas_app.audit.attacks import Attack
from fugas_app.audit.comparison_audit import ORIGINAL, Finding
from fugas_app.audit.evidence import Evidence
from fugas_app.report.figure_style import GREY, WIDTH, Styles, panels, shared_legend
from fugas_app.report.results import INTERVALS, Line
from fugas_app.store.manifest_entries import DAMAGED
from fugas_app.store.shadows import FORGOTTEN, RETAINED
from strategies import RETRAIN

_ATTACKS = {"mia": "Loss threshold", "rmia": "RMIA", "classifier": "Classifier", "min_k": "Min-K%"}
_WATCHED = {FORGOTTEN: "The data to forget", RETAINED: "Data that stays"}
_LEAST_RATE = 1e-3
_SHARES = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


def _rocs(
    findings: Sequence[Finding],
    styles: Styles,
    titles: Mapping[str, str],
    attacks_of: Callable[[Evidence], Mapping[str, Attack]],
) -> Figure | None:
    shown = [f for f in findings if f.row["stage"] in ("original", "unlearned")]
    names = [name for name in titles if any(name in attacks_of(f.evidence) for f in shown)]
    if not names:
        return None
    figure, grid = panels(len(names), height=3.2)
    for axes, name in zip(grid, names, strict=True):
        axes.plot([_LEAST_RATE, 1], [_LEAST_RATE, 1], color=GREY, linewidth=0.6, linestyle=":")
        for finding in shown:
            if attack := attacks_of(finding.evidence).get(name):
                style = styles[finding.row["method"]]
                axes.plot(*attack.curve, color=style["color"], linewidth=1, label=style["label"])
        axes.set(title=titles[name], xlabel="false-positive rate", ylabel="true-positive rate")
    shared_legend(figure, columns=2 + len(names))
    return figure


def roc_figure(findings: Sequence[Finding], styles: Styles) -> Figure | None:
    """Plot each membership attack's ROC curves, for the original and the unlearned models."""
    return _rocs(findings, styles, _ATTACKS, lambda evidence: evidence.attacks)


def ulira_figure(findings: Sequence[Finding], styles: Styles) -> Figure | None:
    """Plot U-LiRA's ROC curves on log axes, which show the few whom it finds with certainty."""
    figure = _rocs(findings, styles, _WATCHED, lambda evidence: evidence.ulira)
    for axes in figure.axes if figure else ():
        axes.set(xscale="log", yscale="log", xlim=(_LEAST_RATE, 1), ylim=(_LEAST_RATE, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    return figure


def plot_work(axes: Axes, lines: Sequence[Line], styles: Styles) -> None:
    """Plot each method's U-LiRA AUC against its clients' work, with a mark for each stage."""
    spent = {(n.method, n.stage): n.mean("samples_processed") or 0 for n in lines}
    whole = spent.get((RETRAIN, "unlearned")) or spent[ORIGINAL, ORIGINAL] or 1
    for method, style in styles.items():
        own = [line for line in lines if line.method == method and line.values("ulira_auc")]
        work = [spent[method, line.stage] / whole for line in own]
        leak = [line.mean("ulira_auc") or 0 for line in own]
        if method == ORIGINAL:
            axes.axhline(*leak, color=GREY, linewidth=1, linestyle="--", label=style["label"])
            continue
        axes.plot(work, leak, color=style["color"], linewidth=0.7)
        for line, x, y in zip(own, work, leak, strict=True):
            low, high = (line.mean(end) or 0 for end in INTERVALS["ulira_auc"])
            axes.vlines(x, low, high, color=style["color"], alpha=0.4)
            mark = style if line is own[-1] else style | {"label": None, "mfc": "white"}
            axes.plot(x, y, linestyle="", markersize=12 if method == RETRAIN else 7, **mark)
            if DAMAGED in line.verdicts():
                axes.plot(x, y, "o", markersize=15, color=GREY, mfc="none")
    axes.axhline(0.5, color=GREY, linewidth=0.6, linestyle=":", zorder=0)
    axes.set_xscale("symlog", linthresh=0.01, linscale=0.3)  # Some methods cost no work.
    axes.autoscale_view()
    axes.xaxis.set_major_locator(FixedLocator(_SHARES))
    axes.xaxis.set_major_formatter("{x:.0%}")
    of = "Retrain's" if (RETRAIN, "unlearned") in spent else "the training's"
    axes.set(xlabel=f"client work, as a share of {of}", ylabel="U-LiRA AUC")


def work_figure(lines: Sequence[Line], styles: Styles) -> Figure | None:
    """Draw what each method costs against what it leaks, if there are shadows."""
    if not any(line.values("ulira_auc") for line in lines if line.method == ORIGINAL):
        return None
    figure = Figure(figsize=(WIDTH, 4.5), layout="constrained")
    plot_work(figure.add_subplot(), lines, styles)
    shared_legend(figure, "outside right upper", columns=1)
    return figure
