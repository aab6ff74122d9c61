"""Tests that nodes learn nothing about each other, and that only what was asked for is sent out."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from flwr.compat.common.recorddict_compat import recorddict_to_fitins

from clients.common.errors import InputError
from clients.protocol.packing import parted
from fugas_app.cli.report import upload
from fugas_app.errors import RunError
from fugas_app.launch import submit
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from strategies.core.replies import views
from tests.flower.commands import user_environment
from tests.sites import Sites, write_pictures
from tests.support import ROOT, command, findings


def test_no_byte_that_a_node_receives_concerns_another_and_no_mark_can_be_tested(tmp_path):
    sites, heard = Sites.of_tables(tmp_path), {}

    def listen(config, message):
        parts = [str(dict(record)) for record in message.content.config_records.values()]
        heard[config["client-id"]] = heard.get(config["client-id"], "") + "".join(parts)

    sites.on_message = listen
    sites.train()
    sites.forget("fugas", lists=sites.write_list("west", ["00201", "00202"], "withdrawn.txt"))
    sites.forget("fugas", clients=["north"])
    sites.train()
    stored = (sites.out / "manifest.json").read_text()
    marks = json.loads(stored)["ledger"][0]["removal"]["samples"]["west"]
    for owner, secrets in {"north": ["north"], "west": ["west", "withdrawn", *marks]}.items():
        for secret in secrets:
            assert [client for client in heard if secret in heard[client]] == [owner]
    assert hashlib.blake2b(b"00201", digest_size=8).hexdigest() not in stored


def test_a_remaining_site_can_subtract_the_models_that_it_is_sent_and_the_receipt_says_so(tmp_path):
    sites, sent = Sites.of_tables(tmp_path, settings={"train.rate": 0.2}), []
    sites.train(2)
    trained = PhaseFolder(sites.out / "training-1")
    bias = trained.weights()[-1]
    leavers = trained.sums()["north"].vector[-len(bias) :]

    def listen(config, message):
        if config["client-id"] == "west" and message.metadata.message_type == "train":
            sent.append(views(parted(recorddict_to_fitins(message.content, True).parameters))[-1])

    sites.on_message = listen
    sites.forget("fugas-undo", clients=["north"])
    assert "subtraction" in findings(sites.out, 1)
    seen = sent[0] - bias
    np.testing.assert_allclose(seen * leavers[0] / seen[0], leavers, atol=1e-6)
    assert np.abs(leavers).max() > 1e-4


HEADERLESS = {
    "no header": ("she has gout,spam\nhe is well,ham\n", {}),
    "a label as the label's name": ("she has gout,1\nhe is well,1\n", {"data.label-column": "1"}),
    "texts as labels": (
        "".join(f"spam,she has gout {n // 2}{'.' * (n % 2)}\n" for n in range(30)),
        {"data.columns": "text,label"},
    ),
}


@pytest.mark.parametrize(("content", "settings"), HEADERLESS.values(), ids=HEADERLESS)
def test_a_misread_tables_sentences_are_quoted_only_at_its_site(
    tmp_path, capsys, content, settings
):
    (file := tmp_path / "site.csv").write_text(content)
    settings |= {"data.text-column": "text"}
    sites = Sites(tmp_path, {"north": file, "south": file}, settings)
    with pytest.raises(InputError, match="fugas inspect at the site") as refusal:
        sites.train()
    assert "gout" not in str(refusal.value) + (sites.out / "fugas.log").read_text()
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    assert "she has gout" in command(capsys, "inspect", file, *sets)[2]
    config = f"client-id='north' data='{file}'"
    status, _, errors = command(capsys, "node", "--node-config", config, *sets)
    assert (status, "gout" in errors) == (2, False)


def test_a_table_that_loses_its_header_between_two_rounds_is_not_quoted_either(tmp_path):
    sites = Sites.of_tables(tmp_path)

    def spoil(config, message):
        if message.metadata.message_type == "train":
            sites.sources["west"].write_text("she has gout,spam\n")

    sites.on_message = spoil
    sites.train(2)
    log = (sites.out / "fugas.log").read_text()
    assert ("names a column" in log, "gout" in log) == (True, False)


WATCHED = """
import socket, sys
asked = []
def refuse(host, *_, **__):
    asked.append(host)
    raise OSError("this test has no network")
socket.getaddrinfo = refuse
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings
assert len(open_site("hf:" + sys.argv[1], "c", DataSettings()).train)
import time
time.sleep(0.5)
print(asked)
"""


@pytest.mark.slow
def test_opening_hugging_face_data_tells_nobody(tmp_path):
    pytest.importorskip("datasets")
    write_pictures(tmp_path / "pictures/train", range(20))
    env = user_environment(HF_HOME=str(tmp_path / "cache"))
    command = [sys.executable, "-c", WATCHED, tmp_path / "pictures"]
    assert subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip() == "[]"


class PretendWandb(BaseHTTPRequestHandler):
    status, streams = 403, 0

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        streaming = self.path.endswith("file_stream")
        PretendWandb.streams += streaming
        project = {"id": "p", "name": "fugas", "entity": {"id": "e", "name": "e"}}
        run = {"bucket": {"id": "1", "name": "r", "displayName": "r", "project": project}}
        known = {"viewer": {"id": "1", "entity": "e", "flags": "{}", "teams": {"edges": []}}}
        known |= {"upsertBucket": run, "createRunFiles": {"runID": "1", "files": []}}
        content = json.dumps({} if streaming else {"data": known}).encode()
        self.send_response(self.status if streaming else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.mark.usefixtures("blank_figures")
def test_an_upload_that_the_server_refuses_fails_and_can_be_repeated(tmp_path, monkeypatch):
    import wandb

    sites = Sites.of_tables(tmp_path)
    sites.train()
    with ThreadingHTTPServer(("127.0.0.1", 0), PretendWandb) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        try:
            wandb.teardown()
            with pytest.raises(RunError, match="403"):
                upload(sites.out, {})
            monkeypatch.setattr(PretendWandb, "status", 200)
            sent = []
            for again in (False, False, True):
                before = PretendWandb.streams
                upload(sites.out, {}, again)
                sent.append(PretendWandb.streams > before)
            assert sent == [True, False, True]
        finally:
            wandb.teardown()
            server.shutdown()


def test_the_bundle_that_every_node_keeps_names_no_client(tmp_path, monkeypatch):
    sites = Sites.of_tables(tmp_path)
    sites.train()
    bundled = []

    def submitted(command, env, log, work):
        bundled.extend(file.read_text() for file in (work / "app").glob("*.*"))
        raise KeyboardInterrupt

    monkeypatch.setattr(submit, "Supervised", submitted)
    settings = load_manifest(sites.out).settings
    job = Job(
        command="forget", settings=settings, target=RequestSpec(clients=["north"]), superlink="x"
    )
    with pytest.raises(KeyboardInterrupt):
        submit.submit(job, tmp_path / "work", 0, print)
    assert bundled
    assert "north" not in "".join(bundled)
