"""The certificate as one printable page. The template is here since a bundle has no .html files."""

from functools import cache

from jinja2 import Environment, StrictUndefined, Template

from fugas_app.certificate.case import written_out
from fugas_app.events import printable
from fugas_app.store.signing import Document

_POINTS = {0: 9.8, 2600: 8.6, 3100: 7.8}
"""The size of type in print, from this many characters on, so that it stays one page."""
_TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Certificate of a request to remove data</title>
<style>
@page { margin: 14mm 16mm; }
html { font: 16px/1.42 "Helvetica Neue", Arial, "Liberation Sans", sans-serif; }
body { color: #1c1c1c; background: white; max-width: 52em; margin: 2em auto; padding: 0 1em;
       overflow-wrap: anywhere; }
h1 { font-size: 1.15em; margin: 0 0 .6em; color: #444; }
h2 { font-size: 1em; margin: 0; }
p, ul { margin: 0; } ul { padding-left: 1.1em; } li + li { margin-top: .15em; }
.headline { font-size: 1.3em; line-height: 1.3; font-weight: bold; padding: .6em .8em;
            border: 1px solid #9b2410; border-left-width: .5em; background: #fdeeea; }
.retrained, .exact, .forgotten { border-color: #0b6b3f; background: #eaf7f0; }
.inconclusive, .backdoor-removed, .class-removed, .covered, .nothing-found {
  border-color: #8a6100; background: #fff6df; }
.terms { margin: .7em 0; color: #444; }
section { display: grid; grid-template-columns: 9.5em minmax(0, 1fr); gap: 0 1em;
          padding: .5em 0; border-top: 1px solid #c8c8c8; break-inside: avoid; }
code { font: .88em "DejaVu Sans Mono", Menlo, Consolas, monospace; }
footer { border-top: 2px solid #1c1c1c; padding-top: .5em; font-size: .85em; color: #444;
         break-inside: avoid; }
@media screen and (max-width: 36em) { section { display: block; } }
@media print {
  html { font-size: {{ points }}pt; line-height: 1.32; }
  body { margin: 0; padding: 0; max-width: none; }
}
</style>
<h1>Certificate of a request to remove data</h1>
<p class="headline {{ document.outcome }}">{{ document.headline }}</p>
<p class="terms">A <i>model</i> is a program that has learnt patterns from records, which is called
<i>training</i>. The records lie at <i>sites</i>, such as hospitals or offices. The <i>operator</i>
keeps the model on a server.</p>
<section><h2>Reference</h2><p>
{% if document.reference is none %}None was given{% else %}<bdi>{{ reference }}</bdi>{% endif %}
 (the operator's request {{ document.request }})</p></section>
{% for section in document.sections %}
<section><h2>{{ section.title }}</h2>
{% if section.id in ("limits", "deleted", "kept") %}
<ul>{% for statement in section.statements %}<li>{{ statement.text }}</li>
{% endfor %}</ul>
{% else %}
<p>{{ section.statements | join(" ", attribute="text") }}</p>
{% endif %}</section>
{% endfor %}
<footer>
<p>Issued on {{ issued }} by the operator's software, from its own records. It is not an
independent audit, and describes that moment only.</p>
<p>The signed original is the .json file that comes with this page. To check both, get the
operator's public key, and run <code>fugas verify FILE.json --key signing.pub</code>. Add
<code>--model FILE</code> to check a model. The key's fingerprint is<br>
<code>{{ key }}</code></p>
</footer>
</html>
"""


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(_TEMPLATE)


def render(document: Document, key: str) -> str:
    """Render a certificate as a self-contained page, in which all text is escaped."""
    reference = printable(document["reference"] or "")
    texts = [s["text"] for section in document["sections"] for s in section["statements"]]
    length = sum(map(len, [reference, *texts]))
    return _template().render(
        document=document,
        reference=reference,
        key=key,
        issued=written_out(document["issued-at"]),
        points=min(points for least, points in _POINTS.items() if length >= least),
    )
