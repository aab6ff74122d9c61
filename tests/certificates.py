"""Issue a request's certificate, and check what must hold of every one."""

import html
import json
from dataclasses import dataclass
from pathlib import Path

from fugas_app.certificate.case import find_case
from fugas_app.certificate.checking import check_signed
from fugas_app.certificate.issuing import issue
from fugas_app.store.manifest_file import load_manifest


@dataclass
class Certificate:
    file: Path
    key: Path

    def __post_init__(self):
        self.document = json.loads(self.file.read_bytes())
        self.page = html.unescape(self.file.with_suffix(".html").read_text())
        self.outcome, self.headline = self.document["outcome"], self.document["headline"]
        sections = self.document["sections"]
        self.codes = {s["code"]: s["text"] for section in sections for s in section["statements"]}

    def mentions(self, text):
        return text in self.page or text in self.file.read_text()

    def certifies(self, model):
        return check_signed(self.file, self.key, model).model_is_certified


def issued(out, request):
    """Writes it beside the run. It verifies, has no path, and its page has every sentence."""
    case = find_case(out, load_manifest(out), str(request))
    file = issue(case, out.with_name(f"{out.name}-{request}"))[2]
    certificate = Certificate(file, out / "signing.pub")
    assert not check_signed(file, certificate.key).problems
    assert all(text in certificate.page for text in certificate.codes.values())
    assert not any(map(certificate.mentions, (str(out.parent), "/srv", ".csv", ".txt", "request-")))
    assert "further-limits" not in certificate.codes, case.receipt["limits"]
    return certificate
