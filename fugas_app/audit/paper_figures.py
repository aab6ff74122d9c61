"""The figures that the FUGAS paper prints (OpenReview msBSL6JnkZ), to set beside a run's own."""

from fugas_app.settings.keys import Settings

PREFIX = "paper_"
COLUMNS = ("paper_accuracy", "paper_asr", "paper_f_acc", "paper_c_acc", "paper_r_acc")

_SPLITS = (
    ("cifar10", "dirichlet"),
    ("cifar10", "iid"),
    ("cifar100", "dirichlet"),
    ("cifar100", "iid"),
)
_NO_FLOOR = "fugas-paper@floor=0@projection="
Figures = dict[str, tuple[float | None, ...]]
"""By method, a figure for each of `_SPLITS`, or for its first two."""

# Tables 1 and 3, with one leaving client.
_ACCURACY: Figures = {
    "original": (0.467, 0.539, 0.250, 0.258),
    "retrain": (0.576, 0.700, 0.298, 0.325),
    "ascent": (0.111, 0.099, 0.010, 0.013),
    "pgd": (0.108, 0.099, 0.029, 0.010),
    "fedbu": (0.049, 0.356, 0.116, 0.132),
    "federaser": (0.353, 0.548, 0.164, 0.202),
    "fedosd": (0.482, 0.545, 0.281, 0.312),
    "fugas-paper": (0.533, 0.686, 0.295, 0.325),
    f"{_NO_FLOOR}none@loss=ascent": (0.111, 0.099),
    f"{_NO_FLOOR}none": (0.428, 0.575),
    f"{_NO_FLOOR}orthogonal": (0.466, 0.495),
}
_ASR: Figures = {
    "original": (0.914, 0.670, 0.890, 0.785),
    "retrain": (0.032, None, 0.001, 0.005),
    "ascent": (0, 0, 0, 0),
    "pgd": (0, 0, 0, 0),
    "fedbu": (0, 0, 0, 0),
    "federaser": (0.019, 0.047, 0.005, 0.004),
    "fedosd": (0.005, 0, 0.001, 0.001),
    "fugas-paper": (0.010, 0.006, 0.006, 0.009),
}
# With two leaving clients.
_ACCURACY_OF_TWO: Figures = {
    "retrain": (0.578, 0.691, 0.298, 0.320),
    "ascent": (0.010, 0.099),
    "pgd": (0.108, 0.103),
    "fedbu": (0.064, 0.336),
    "federaser": (0.371, 0.572),
    "fedosd": (0.299, 0.562),
    "fugas-paper": (0.462, 0.674, 0.299, 0.324),
}
_ASR_OF_TWO: Figures = {
    "retrain": (0.062, 0.021, 0.002, 0.005),
    "fugas-paper": (0.013, 0.008, 0.003, 0.008),
}
# Table 5.
_RECOVERED_ACCURACY: Figures = {
    "federaser": (0.373, 0.585),
    "fedosd": (0.546, 0.703),
    "fugas-paper": (0.545, 0.703, 0.295, 0.325),
}
_RECOVERED_ASR: Figures = {"fugas-paper": (0.067, None, 0.037, 0.027)}
# Table 6, on CIFAR-10: F-Acc, C-Acc and R-Acc.
_OVERLAP = {
    "retrain": (0, 0.358, 0.704),
    "federaser": (0, 0, 0.601),
    "fedosd": (0.001, 0.001, 0.679),
    "fugas-paper": (0.008, 0.177, 0.699),
}
_BY_LEAVERS_AND_STAGE = {
    (1, "original"): (_ACCURACY, _ASR),
    (1, "unlearned"): (_ACCURACY, _ASR),
    (1, "recovered"): (_RECOVERED_ACCURACY, _RECOVERED_ASR),
    (2, "unlearned"): (_ACCURACY_OF_TWO, _ASR_OF_TWO),
}


def printed_figures(settings: Settings, method: str, stage: str) -> dict[str, float]:
    """Look up the paper's figures for one row of a comparison, as far as we have them."""
    split, leavers = (settings.data.name, settings.data.split), len(settings.forget)
    if not settings.beside_paper or settings.forget_classes or settings.forget_samples:
        return {}
    if (split, leavers, stage) == (("cifar10", "overlap"), 1, "unlearned"):
        return dict(zip(COLUMNS[2:], map(float, _OVERLAP.get(method, ())), strict=False))
    tables = zip(COLUMNS, _BY_LEAVERS_AND_STAGE.get((leavers, stage), ()), strict=False)
    found = {c: dict(zip(_SPLITS, t.get(method, ()), strict=False)).get(split) for c, t in tables}
    return {column: float(figure) for column, figure in found.items() if figure is not None}
