"""Hospitals whose patients have several visits each, and the `fugas` command on their run."""

import json
from contextlib import ExitStack
from unittest import mock

import numpy as np

from fugas_app.certificate.checking import check_signed
from fugas_app.federation.transport import Transport
from fugas_app.jobs.run_job import run_job
from fugas_app.operations import commands
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from tests.certificates import Certificate
from tests.grids import DeployedGrid
from tests.sites import LEAN, read_rows, watching, write_rows
from tests.support import Recorder, command, forget_cached_data

SETTINGS = LEAN | {"data.id-column": "patient", "record.sums": False, "train.rate": 1e-4}
SETTINGS |= {"model": "tests.own_code:linear", "data.holdout": 0.25}
EXACT = {"train.mode": "exact", "exact.features": 8, "data.id-column": "patient"}
EXACT |= {"federation.wait": 0.001}


def visit(patient, serial):
    """The column "a" holds the serial number, by which a batch shows which rows train."""
    values = np.random.default_rng(serial).normal(size=2) + serial % 2
    row = {"patient": patient, "a": str(serial), "label": "xy"[serial % 2]}
    return row | {"b": f"{values[0]:.4f}", "c": f"{values[1]:.4f}"}


def patients(first, count=12, visits=2, spell="P-{}".format):
    """Every hospital calls its patients P-0, P-1 and so on."""
    return [visit(spell(n // visits), first + n) for n in range(count * visits)]


class Hospitals:
    """Real nodes in all but their processes, or with `simulated` the command as it is."""

    def __init__(self, folder, capsys, settings=SETTINGS, simulated=False, sites=None):
        self.folder, self.out, self.capsys = folder, folder / "run", capsys
        self.settings, self.simulated, self.rounds, self.exports = settings, simulated, 0, 0
        self.away, self.id_keys, self.trained, self.messages = set(), {}, set(), []
        usual = {site: patients(100 * n) for n, site in enumerate(["north", "south", "west"])}
        for site, rows in (sites or usual).items():
            self.write(site, rows)
        (folder / "ids.key").write_text("1" * 64)

    def file(self, site):
        return self.folder / "sites" / f"{site}.csv"

    def write(self, site, rows):
        write_rows(self.file(site), rows)

    def rows(self, site):
        return read_rows(self.file(site))

    def edit(self, site, change):
        self.write(site, change(self.rows(site)))

    def serials(self, site, patient):
        return {int(row["a"]) for row in self.rows(site) if row["patient"] == patient}

    def _on_nodes(self, job, out, manifest):
        def meddle(config, message, reply):
            forget_cached_data()
            self.messages.append(repr(message.content.config_records))
            return reply

        nodes = []
        for file in sorted((self.folder / "sites").glob("*.csv")):
            key = self.id_keys.get(file.stem, self.folder / "ids.key")
            node = {"client-id": file.stem, "data": str(file)} | (
                {"id-key": str(key)} if key else {}
            )
            nodes += [] if file.stem in self.away else [node]
        transport = Transport(DeployedGrid(nodes, meddle=meddle))
        transport.pause = 0
        return run_job(job.model_copy(update={"report": False}), transport, Recorder())

    def fugas(self, *words):
        """Returns the exit status. `said` has the output, and `trained` the rows that trained."""
        forget_cached_data()
        self.trained = set()
        with ExitStack() as stack:
            stack.enter_context(watching(lambda serials, *_: self.trained.update(serials)))
            stack.enter_context(mock.patch("fugas_app.report.federation.write_federation_report"))
            if not self.simulated:
                stack.enter_context(mock.patch.object(commands, "_run", self._on_nodes))
            status, *said = command(self.capsys, *words)
        self.said = "".join(said)
        return status

    def train(self, *flags):
        self.rounds += 1
        values = self.settings | ({"data.path": self.folder / "sites"} if self.simulated else {})
        values |= {} if "train.mode" in values else {"train.rounds": self.rounds}
        sets = (
            f"--set={key}={str(value).lower() if value in (True, False) else value}"
            for key, value in values.items()
        )
        return self.fugas("train", "--out", self.out, "--in-process", *sets, *flags)

    def forget(self, *flags):
        return self.fugas("forget", self.out, "--in-process", *flags)

    def export(self, *flags):
        self.exports += 1
        file = self.folder / f"model-{self.exports}.safetensors"
        assert self.fugas("export", self.out, file, *flags) == 0, self.said
        return file

    def manifest(self):
        return load_manifest(self.out)

    def open_references(self):
        requests = status_of(self.out)["requests"]
        return sorted({r["reference"] for r in requests if r["open"] and r["reference"]})

    def certificates(self):
        """By reference. Each verifies."""
        found = {}
        files = (self.out / "certificates").glob("request-*.json")
        for file in sorted(files, key=lambda file: json.loads(file.read_bytes())["request"]):
            certificate = Certificate(file, self.out / "signing.pub")
            assert not check_signed(file, certificate.key).problems
            found[certificate.document["reference"]] = certificate
        return found

    def files_with(self, text):
        files = (file for file in self.out.rglob("*") if file.is_file())
        return [file.name for file in files if text.encode() in file.read_bytes()]
