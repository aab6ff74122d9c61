"""Tests the report's page, figures and tables, and that users' text stays plain text in them."""

import csv
import html
import json
import re

import pytest

from fugas_app.events import printable
from fugas_app.operations.publishing import show_results
from fugas_app.report import curves, tables
from fugas_app.report.results import lines_of, summary_table, write_csv
from fugas_app.store.files import file_name
from tests.grids import DeployedGrid
from tests.support import TINY, compare, forget, run, write_sites

HOSTILE = '<script>alert("x")</script> $\\frac{ ../_é\x1b[2J'


@pytest.mark.slow
def test_the_report_is_one_offline_file_with_every_figure(tmp_path):
    rows = compare(tmp_path, TINY | {"methods": "retrain,fugas", "seeds": "0,1"}, report=True)
    page = (tmp_path / "report.html").read_text()
    names = {"rounds", "tradeoff", "norms", "angles", "radar", "roc", "classes", "samples"}
    assert {f.name for f in (tmp_path / "figures").iterdir()} == {
        f"{n}.{s}" for n in names for s in ("png", "pdf")
    }
    assert [link[:22] for link in re.findall(r'(?:src|href)="([^"]*)', page)] == [
        "data:image/png;base64,"
    ] * 8
    assert page.index(html.escape(rows[0]["reason"]).split("&")[0]) < page.index("<img")
    cell = lines_of(rows)[-1].cell("accuracy")
    assert cell in page
    assert cell in (tmp_path / "results.md").read_text()
    assert cell.replace("±", r"$\pm$") in (tmp_path / "results.tex").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("strength", [0, 0.25])
def test_the_terminals_table_says_when_nothing_tested_for_memorising(tmp_path, capsys, strength):
    compare(tmp_path, TINY | {"methods": "retrain", "tracer.strength": strength})
    capsys.readouterr()
    show_results(tmp_path)
    assert ("no tracer" in capsys.readouterr().out) == (strength == 0)


@pytest.mark.slow
def test_users_text_stays_text_in_a_report(tmp_path):
    files = write_sites(tmp_path / "sites")
    files["east"].write_text(files["east"].read_text().replace(",e\n", ",<b>$e^{\n"))
    nodes = [{"client-id": HOSTILE + site, "data": str(file)} for site, file in files.items()]
    out, values = (
        tmp_path / "run",
        {"train.rounds": 2, "record.sums": True, "audit.max-accuracy-drop": 1},
    )
    run("train", out, values, DeployedGrid(nodes))
    forget(
        out, clients=[HOSTILE + "north"], classes=["<b>$e^{"], grid=DeployedGrid(nodes), report=True
    )
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>|\x1b", page)
    assert json.loads((out / "receipts/request-1.json").read_text())["forgotten"]["clients"] == [
        HOSTILE + "north"
    ]
    assert not (out / "figures/samples.png").exists()


def test_users_text_stays_text_in_tables_file_names_and_terminals(tmp_path):
    cells = [["a", "b", "c"], ["[x]_1|<i>", r"\input{y} 5% & $", "z"]]
    assert (
        tables.markdown(cells).splitlines()[2] == r"| \[x\]\_1\|\<i\> | \\input{y} 5% \& \$ | z |"
    )
    assert (
        r"{[}x{]}\_1\textbar{}\textless{}i\textgreater{} & "
        r"\textbackslash{}input\{y\} 5\% \& \$ & z \\" in tables.latex(cells)
    )
    write_csv(tmp_path / "t.csv", ["v"], [{"v": v} for v in ("=1+1", " @x", "-2+3", -0.5, None)])
    with (tmp_path / "t.csv").open() as file:
        assert [row[0] for row in csv.reader(file)] == ["v", "'=1+1", "' @x", "'-2+3", "-0.5", ""]
    names = [file_name(text) for text in ("..", "a/b", "a_b", "A/b", "a" * 300, HOSTILE)]
    assert len(set(names)) == 6
    assert all(re.fullmatch(r"[a-z0-9_=@-][a-z0-9._=@-]{0,70}", name) for name in names)
    assert "\x1b" not in printable(HOSTILE)


def test_the_table_shows_mean_deviation_and_split_verdicts():
    rows = [
        {"method": "m", "stage": "unlearned", "accuracy": a, "verdict": v}
        for a, v in ((0.5, "masked"), (0.6, "forgotten"), (0.7, "masked"))
    ]
    assert summary_table(lines_of(rows)) == [
        ["Method", "Stage", "Accuracy", "Verdict"],
        ["m", "unlearned", "0.600 ± 0.100", "masked (2), forgotten (1)"],
    ]


@pytest.mark.parametrize("name", ["fugas", "fugas@rate=0.01"])
def test_plain_labels_are_their_own_folder_names(name):
    assert file_name(name) == name


@pytest.mark.usefixtures("blank_figures")
def test_a_federations_page_counts_all_clients_and_puts_p_beside_z(tmp_path):
    values = TINY | {"tracer.strength": 1, "audit.max-accuracy-drop": 1, "recover.rounds": 0}
    run("train", tmp_path, values, report=True)
    assert "by round" not in (tmp_path / "report.html").read_text()  # It was measured only once.
    forget(tmp_path, clients=["0"], method="continue", report=True)
    page = (tmp_path / "report.html").read_text()
    assert "3 clients, of which 1 has left." in page
    assert "<th>Tracer z</th><th>p of that z</th>" in page
    assert "Accuracy by round" in page


@pytest.mark.parametrize(("rounds", "drawn"), [(1, False), (2, True)])
def test_no_chart_is_one_dot(rounds, drawn):
    row = {"stage": "unlearned", "accuracy": 0.5, "tracer_z": 1.0, "forget_norm": 1.0}
    curve = [curves.Curve("method", [[row] * rounds])]
    charts = (
        curves.progress_figure(curve, {}),
        curves.tracer_figure(curve),
        curves.norms_figure(curve, [{}]),
    )
    assert [chart is not None for chart in charts] == [drawn] * 3
