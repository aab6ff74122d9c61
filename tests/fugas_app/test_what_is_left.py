"""Plants one person's id, category and text at a site, and searches every file for them."""

import logging
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from clients.data.shared_cache import drop_outdated
from clients.data.tables.feature_encoding import category_code, encoded
from clients.protocol.random_features import used_inputs
from fugas_app.cli.export import export
from fugas_app.cli.purge import purge_folder
from fugas_app.launch.in_process import LocalNodes
from fugas_app.store.manifest_file import load_manifest
from tests.sites import Sites, write_rows

ID, CATEGORY, TEXT = "pat-7731-qz", "xanthoma-9", "she fell off the quince tree"
CODE = np.float32(category_code(CATEGORY))
"""What a site's decoded table holds in place of the category."""
FORMS = {
    name: [value.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
    for name, value in {"id": ID, "category": CATEGORY, "text": TEXT}.items()
}
FORMS["category"].append(CODE.tobytes())
TABLE = {"data.ignore-columns": "note", "audit.samples": 50}
KINDS = {
    "undo": ("fugas-undo", TABLE),
    "traced undo": ("fugas-undo", TABLE | {"tracer.strength": 0.25}),
    "traced retrain": ("retrain", TABLE | {"tracer.strength": 0.25}),
    "exact": (None, {"data.ignore-columns": "note", "train.mode": "exact", "exact.features": 16}),
}


def patients(site):
    rng = np.random.default_rng(ord(site))
    return [
        {"id": f"{site}{n}", "code": "pq"[n % 3 % 2], "x": f"{x:.3f}", "note": "the cat is here"}
        | {"label": int(x > 0)}
        for n, x in enumerate(rng.normal(size=30))
    ]


class Hospitals(Sites):
    """Nodes whose caches, keys, log and messages all lie in one folder, beside the server's."""

    def __init__(self, folder, settings, names="abc"):
        super().__init__(folder, {name: folder / name / "data.csv" for name in names}, settings)
        for name, file in self.sources.items():
            write_rows(file, patients(name))
        planted = {"id": ID, "code": CATEGORY, "x": "0.5", "note": TEXT, "label": 0}
        self.edit("c", lambda rows: [*rows, planted])

    def grid(self):
        grid = super().grid()
        for config in grid.configs.values():
            config["tracer-key"] = str(self.folder / f"{config['client-id']}.key")
        return grid

    def _watch(self):
        """Keeps every message, as the SuperLink's database may."""
        answer = LocalNodes.answer

        def keeping(grid, message):
            reply = answer(grid, message)
            with (self.folder / "messages").open("a") as kept:
                for one in (message, reply):
                    records = one.content.config_records.values() if one.has_content() else ()
                    print(*map(dict, records), one.has_error() and one.error.reason, file=kept)
            return reply

        return mock.patch.object(LocalNodes, "answer", keeping)

    def delete_the_patient(self):
        self.edit("c", lambda rows: [row for row in rows if row["id"] != ID])

    def _shows_the_category(self, arrays):
        """Whether a model, or a client's sum, has anything on the inputs that the category sets."""
        manifest = load_manifest(self.out)
        if manifest.settings.is_exact:
            inputs = used_inputs(np.array([[CODE]]), np.array([True]))
            return any(a.dtype.kind == "i" and np.isin(inputs, a).all() for a in arrays.values())
        if manifest.form.is_text:
            return False
        inputs = np.flatnonzero(encoded(np.array([[CODE]]), manifest.form.features[:1]))
        first = load_file(manifest.start_file(self.out, "initial.safetensors"))["hidden1.weight"]
        if "sum" in arrays:
            moved = arrays["sum"][: first.size].reshape(first.shape)
            # The record also keeps what is left of the first weights.
            return moved[:, inputs].any() and (moved != first)[:, inputs].any()
        return (arrays.get("hidden1.weight", first) != first)[:, inputs].any()

    def search(self):
        """By what was planted, the top folders or files in which it is found."""
        found = {name: set() for name in FORMS}
        for file in (file for file in self.folder.rglob("*") if file.is_file()):
            content, place = file.read_bytes(), file.relative_to(self.folder)
            for name, forms in FORMS.items():
                if any(form in content or form in bytes(place) for form in forms):
                    found[name].add(place.parts[0])
            if file.suffix == ".safetensors" and self._shows_the_category(load_file(file)):
                found["category"].add(place.parts[0])
        return found

    def forget_and_purge(self, method, deletes_first):
        if deletes_first:
            self.delete_the_patient()
        self.forget(
            method, lists=self.write_list("c", [ID]), report=True, confirmed=["c"] * deletes_first
        )
        self.delete_the_patient()
        (self.folder / "c/list.txt").unlink()
        drop_outdated(self.folder / "scratch")  # A node does this every few seconds.
        purge_folder(self.out, lambda: True)
        export(self.out, self.folder / "export.safetensors")


@pytest.fixture
def folder(tmp_path, monkeypatch, blank_figures):
    for variable, name in (("FUGAS_SCRATCH", "scratch"), ("FUGAS_CACHE", "cache")):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    for name in "abc":  # With a random key, the search would meet other bytes each time.
        (tmp_path / f"{name}.key").write_text(name * 64)
    logging.getLogger("flwr").addHandler(log := logging.FileHandler(tmp_path / "node.log"))
    yield tmp_path
    logging.getLogger("flwr").removeHandler(log)
    log.close()


NOWHERE = {"id": set(), "category": set(), "text": set()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names", "deletes_first"),
    [
        ("undo", "abc", True),
        ("traced undo", "abc", False),
        ("traced undo", "ac", False),  # The site holds most of the data, so it is retrained.
        ("traced retrain", "abc", False),
        ("exact", "abc", False),
    ],
)
def test_a_request_and_a_purge_leave_nothing_of_a_row(folder, kind, names, deletes_first):
    method, settings = KINDS[kind]
    sites = Hospitals(folder, settings, names)
    sites.edit("a", lambda rows: rows[:20])
    if method is None:
        sites.settings = settings | {"federation.wait": 0.001}
    sites.train(2)
    export(sites.out, folder / "old.safetensors")
    assert sites.search() == {
        "id": {"c", "scratch"},
        "category": {"c", "scratch", "run", "old.safetensors"},
        "text": {"c"},
    }
    (folder / "old.safetensors").unlink()
    sites.forget_and_purge(method, deletes_first)
    assert load_manifest(sites.out).ledger[0].method.name == (
        "fast-retrain" if names == "ac" else method or "exact"
    )
    assert "To forget" in (folder / "node.log").read_text()
    assert "list.txt" in (folder / "messages").read_text()
    assert sites.search() == NOWHERE


@pytest.mark.slow
def test_a_request_and_a_purge_leave_nothing_of_a_text(folder, tmp_path_factory):
    from tests.tiny_transformers import save

    model = save(tmp_path_factory.mktemp("bert"), "bert")
    sites = Hospitals(folder, {"model": model, "data.text-column": "note", "audit.samples": 50})
    sites.train()
    assert sites.search() == {"id": {"c", "scratch"}, "category": {"c"}, "text": {"c", "scratch"}}
    sites.forget_and_purge("fugas-undo", deletes_first=False)
    assert sites.search() == NOWHERE


def test_another_methods_request_does_not_keep_a_later_one_from_removing_a_category(folder):
    sites = Hospitals(folder, TABLE, "abcd")
    sites.train(2)
    sites.forget("continue", clients=["d"])
    assert "run" in sites.search()["category"]
    sites.forget_and_purge("fugas-undo", deletes_first=False)
    assert sites.search() == NOWHERE
