"""Tests people's requests on a real SuperLink and SuperNodes, which share a key for ids."""

import pytest

from fugas_app.launch.sandbox import NAME, Sandbox
from tests.flower.commands import fugas
from tests.hospitals import EXACT, Hospitals, patients

pytestmark = pytest.mark.flower


def test_a_person_is_removed_at_every_site_and_their_id_is_in_no_file_of_the_server(
    tmp_path, capsys
):
    rows = {site: patients(100 * n, spell="Patient-{}".format) for n, site in enumerate("ab")}
    sites = Hospitals(tmp_path, capsys, sites=rows)
    settings = EXACT | {"clients": 2, "data.shared-ids": "true", "federation.wait": 60}
    with Sandbox(tmp_path / "federation") as sandbox:
        sandbox.start_superlink()
        sandbox.start_nodes({site: sites.file(site) for site in rows})
        home = {"FLWR_HOME": str(sandbox.home)}
        fugas("train", "--superlink", NAME, "--out", sites.out, sets=settings, **home)
        before = sites.export()
        fugas("forget", sites.out, "--person=Patient-3", "--reference=A", **home)
    certificate = sites.certificates()["A"]
    assert (certificate.outcome, certificate.codes["found"].split()[0]) == ("exact", "4")
    assert (certificate.certifies(sites.export()), certificate.certifies(before)) == (True, False)
    assert sites.files_with("Patient-") == []
    files = (file for file in (tmp_path / "federation").rglob("*") if file.is_file())
    assert not [file for file in files if b"Patient-" in file.read_bytes()]
