"""Save a table in each format, and read it as a site does."""

import pandas as pd
import pytest

from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings

SAVERS = {
    "csv": lambda frame, file: frame.to_csv(file, index=False),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "parquet": lambda frame, file: frame.to_parquet(file),
    "xlsx": lambda frame, file: frame.to_excel(file, index=False),
    "hub": lambda frame, file: (
        pytest.importorskip("datasets").Dataset.from_pandas(frame).save_to_disk(file)
    ),
}


def site(path, /, **data):
    return open_site(str(path), "a", DataSettings(**{"holdout": 1e-9} | data))


def saved(folder, suffix, columns):
    SAVERS[suffix](pd.DataFrame(columns), file := folder / f"a.{suffix}")
    return file


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
