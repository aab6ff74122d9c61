"""Tests that the manual says what the result files say, and that its links lead somewhere."""

import re

import pytest

from results import experiment, page
from tests.support import ROOT
from tools import settings_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_results_page_is_current():
    assert page.PAGE.read_text(encoding="utf-8") == page.render(), "run python -m results"


def test_the_readme_repeats_rows_of_the_results_page():
    def rows(text):
        return [line for line in text.splitlines() if re.match(r"\| .* \| 0?\.\d+ [|/]", line)]

    quoted, published = rows(PAGES[0].read_text()), rows(page.render())
    assert quoted
    assert set(quoted) <= set(published)


def test_a_result_file_that_lacks_a_seed_is_refused(tmp_path, monkeypatch):
    (tmp_path / "run.toml").write_text('methods = ["fugas"]\nseeds = [0, 1]')
    (tmp_path / "run.csv").write_text("seed,method,stage\n0,fugas,unlearned\n")
    monkeypatch.setattr(experiment, "FOLDER", tmp_path)
    with pytest.raises(ValueError, match="lacks a seed of fugas"):
        experiment.Experiment("run")


def test_links_lead_to_a_file_and_a_heading():
    for source in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "results/README.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / path if path else source
            assert target.exists(), (source.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_source_files_and_folders_that_the_manual_names_exist():
    tops = ("fugas_app", "strategies", "clients", "tests", "examples", "benchmarks", "results")
    paths = [f"/{path.relative_to(ROOT)}" for top in tops for path in (ROOT / top).rglob("*")]
    paths += [f"/{top}" for top in tops]
    for source in PAGES:
        text = source.read_text()
        names = re.findall(rf"`([\w/]+\.py|(?:{'|'.join(tops)})/[\w/.]*)`", text)
        if source.name == "architecture.md":
            names += re.findall(r"`([\w/]+/)`", text)
        for name in names:
            assert any(path.endswith(f"/{name.rstrip('/')}") for path in paths), (source.name, name)


def test_the_settings_reference_is_current():
    written = settings_page.PAGE.read_text(encoding="utf-8")
    assert written == settings_page.render(), "run python -m tools.settings_page"


def test_the_pages_that_the_source_names_exist():
    for top in ("fugas_app", "strategies", "clients", "results", "conf", "examples"):
        for source in (*(ROOT / top).rglob("*.py"), *(ROOT / top).rglob("*.toml")):
            for name in re.findall(r"docs/[\w-]+\.md", source.read_text(encoding="utf-8")):
                assert (ROOT / name).exists(), (source, name)
