"""A spreadsheet's rows of totals are refused, and no sample is taken for one."""

import re

import numpy as np
import pandas as pd
import pytest

from clients.common.errors import InputError
from clients.data.tables.totals import summed_totals
from tests.saved_tables import saved, site


def rents(count=30):
    area = np.random.default_rng(0).uniform(20, 120, count).round(1)
    return [[n + 1, "ab"[n % 2], a, round(9 * a, 2)] for n, a in enumerate(area)]


def rents_site(folder, rows, suffix="csv", **data):
    file = saved(folder, suffix, pd.DataFrame(rows, columns=["id", "kind", "area", "rent"]))
    return site(file, task="regression", label_column="rent", **data)


SUMS = np.sum([row[2:] for row in rents()], axis=0).round(2).tolist()


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("place", "row"),
    [
        (30, ["Total", "", *SUMS]),
        (0, ["", "", *SUMS]),
        (30, ["Yhteensä", "", "", SUMS[1]]),
        (30, ["", "Average:", 70, 630]),
        (12, ["Subtotal", "", 900, 8100]),
    ],
)
def test_a_row_that_sums_up_the_others_is_refused_by_its_line(tmp_path, suffix, place, row):
    rows = [*rents()[:place], row, *rents()[place:]]
    with pytest.raises(InputError, match=f"(line|row) {place + 2}: this row sums up"):
        rents_site(tmp_path, rows, suffix)
    assert len(rents_site(tmp_path, rows, suffix, reader_version=2).train) == 31


def flats(count=40, seed=0):
    rng = np.random.default_rng(seed)
    area, rooms = rng.integers(30, 120, count), rng.integers(1, 5, count)
    flat = [f"F{5 * n // count}" for n in range(count)]
    return pd.DataFrame({"flat": flat, "area": area, "rooms": rooms, "label": 10.3 * area + rooms})


def summary(name, rows, how="sum", **cells):
    return pd.DataFrame([{"flat": name, **rows.iloc[:, 1:].agg(how)} | cells])


FLATS = flats()


@pytest.mark.parametrize(
    "parts",
    [
        *(
            [
                p
                for k, rows in FLATS.groupby("flat")
                for p in (rows, summary(name.format(k), rows))[::s]
            ]
            for name, s in (("Total", 1), ("Subtotal", 1), ("{} Total", 1), ("Sum of {}", -1))
        ),
        [FLATS, summary("Total 2024", FLATS, rooms=2.5)],
        [FLATS, summary("Yhteensä", FLATS, rooms=2.5)],
        [FLATS, summary("Total (EUR)", FLATS), summary("Average (EUR)", FLATS, "mean")],
        [FLATS, summary("All flats", FLATS, label=FLATS.label.sum().round(-1), rooms=2.5)],
    ],
)
def test_subtotals_and_totals_of_other_names_are_all_refused(tmp_path, parts):
    table = pd.concat(parts)
    with pytest.raises(InputError) as refusal:
        site(saved(tmp_path, "csv", table), task="regression")
    lines = 2 + np.flatnonzero(~table.flat.isin(FLATS.flat))
    assert re.findall(r"line (\d+): this row sums up", str(refusal.value)) == list(map(str, lines))


def test_random_rows_with_a_word_for_a_total_are_samples(tmp_path):
    for seed in range(100):
        table = flats(5 + seed % 20, seed)
        table["flat"] = np.random.default_rng(seed).choice(
            ["Total knee", "All in", "Hip"], len(table)
        )
        assert len(site(saved(tmp_path, "csv", table), task="regression").train) == len(table)


def test_a_category_named_total_is_no_sum(tmp_path):
    rows = [[n, "Total" if n % 3 == 0 else "Partial", *rest] for n, _, *rest in rents()]
    assert len(rents_site(tmp_path, rows).train) == 30


def test_a_rare_word_beside_an_id_is_a_category(tmp_path):
    assert len(rents_site(tmp_path, [*rents(), [31, "Average", 70, 630]]).train) == 31


@pytest.mark.parametrize("columns", [1, 2])
def test_no_sample_of_heavy_tails_or_repeated_outliers_is_taken_for_a_sum(columns):
    rng = np.random.default_rng(0)
    for rows in rng.integers(3, 40, 4000):
        numbers = np.ceil(20 * rng.pareto(1, (rows, columns))).astype(np.float32)
        assert not summed_totals(numbers)
        numbers[-2:] = 999_999_999
        assert not summed_totals(numbers)
