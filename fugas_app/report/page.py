"""The HTML page. Its template is here because a Flower bundle carries no .html files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from fugas_app.report.figure_style import Picture
from fugas_app.report.legend import VERDICTS
from fugas_app.store.files import write_whole
from fugas_app.store.manifest import Manifest

REPORT = "report.html"

_TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; } h2 { margin: 1.8em 0 .3em; font-size: 1.25em; }
p { margin: .4em 0; max-width: 55em; overflow-wrap: anywhere; }
.quiet { color: #555; } .scroll { overflow-x: auto; }
.warning { background: #fff3d6; border-left: 4px solid #e69f00; padding: .6em 1em; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .9em .25em 0; text-align: left; vertical-align: top; }
th { border-bottom: 2px solid #1c1c1c; white-space: nowrap; }
tr.first td { border-top: 1px solid #d8d8d8; } td:first-child { font-weight: 600; }
td.short { white-space: nowrap; } img { max-width: 100%; display: block; margin-top: .6em; }
.verdict { padding: .05em .6em; border-radius: 1em; white-space: nowrap; font-weight: 600; }
.retrained, .exact, .forgotten { background: #d3f0e0; color: #07502f; }
.masked { background: #ffe9b3; color: #664400; }
.not-forgotten { background: #fbd7d0; color: #8a1c06; }
.damaged { background: #e9d9f3; color: #52206f; }
.inconclusive, .backdoor-removed, .class-removed { background: #e6e6e6; }
summary { cursor: pointer; margin-top: 1em; font-weight: 600; }
</style>
{% macro table(cells) %}
<div class="scroll"><table>
<tr>{% for cell in cells[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in cells[1:] %}{% set first = loop.changed(row[0]) %}
<tr{% if first %} class="first"{% endif %}>{% for cell in row %}
<td{% if cell|length < 40 %} class="short"{% endif %}>
{%- if cells[0][loop.index0] == "Verdict" -%}
{% for part in cell.split(", ") %}{% set word = part.split(" ")[0] %}
<div><span{% if word in meanings %} class="verdict {{ word }}"{% endif %}>{{ part }}</span></div>
{%- endfor %}
{%- elif first or not loop.first %}{{ cell }}{% endif %}</td>
{% endfor %}</tr>
{% endfor %}</table></div>
{% endmacro %}
<h1>{{ title }}</h1>
<p class="quiet">{{ lead }}</p>
{% for warning in warnings %}<p class="warning">{{ warning }}</p>{% endfor %}
{% for section in sections %}
{% if section.folded %}<details><summary>{{ section.title }}</summary>
{% else %}<h2>{{ section.title }}</h2>{% endif %}
{% for text in section.texts %}<p class="quiet">{{ text }}</p>{% endfor %}
{% for cells in section.tables %}{{ table(cells) }}{% endfor %}
{% if section.folded %}</details>{% endif %}
{% endfor %}
{% for picture in pictures %}
<h2>{{ picture.title }}</h2>
<p class="quiet">{{ picture.caption }}</p>
<img alt="{{ picture.title }}" src="data:image/png;base64,{{ picture.encoded }}"
     width="{{ picture.width }}">
{% endfor %}
<h2>Settings and versions</h2>
<p class="quiet">{{ versions }}</p>
<details><summary>All settings</summary>{{ table(settings) }}</details>
</html>
"""


@dataclass(frozen=True)
class PageSection:
    """A heading of the page, with the paragraphs and tables below it."""

    title: str
    texts: Sequence[str] = ()
    tables: Sequence[Sequence[Sequence[str]]] = field(default_factory=tuple)
    folded: bool = False


def verdict_key() -> PageSection:
    """Build the folded section that explains each verdict."""
    rows = [["Verdict", "Meaning"], *map(list, VERDICTS.items())]
    return PageSection("What the verdicts mean", tables=[rows], folded=True)


def write_page(
    out: Path,
    manifest: Manifest,
    lead: str,
    warnings: Sequence[str],
    sections: Sequence[PageSection],
    pictures: Sequence[Picture],
) -> None:
    """Write report.html: one self-contained file, in which all text is escaped."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    settings = [[k, json.dumps(v, ensure_ascii=False)] for k, v in manifest.settings.flat().items()]
    page = environment.from_string(_TEMPLATE).render(
        title=f"Unlearning report: {out.resolve().name}",
        lead=lead,
        warnings=warnings,
        sections=sections,
        pictures=pictures,
        meanings=VERDICTS,
        versions=", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
        settings=[["Setting", "Value"], *settings],
    )
    write_whole(out / REPORT, page)
