"""A site's secret key, which draws the tracer's noise and marks forgotten samples."""

import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clients.common.errors import InputError
from clients.common.text import read_text
from clients.data.samples import Array, Samples
from clients.protocol.run_setup import KeyFingerprint

WITNESSES = 8


@dataclass(frozen=True)
class SiteKey:
    secret: bytes = field(repr=False)

    @classmethod
    def simulated(cls, seed: int, client: str) -> "SiteKey":
        return cls(hashlib.sha256(f"tracer {seed} {client}".encode(errors="replace")).digest())

    @classmethod
    def read(cls, file: Path) -> "SiteKey":
        text = read_text(file, 1 << 20).strip()
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise InputError(
                f"{file} is not a tracer key, which has 64 hexadecimal digits. Restore it from a "
                "backup, or name another file."
            )
        return cls(bytes.fromhex(text))

    @classmethod
    def read_or_create(cls, file: Path, make_folder: bool = False) -> "SiteKey":
        try:
            if not file.exists():
                if make_folder:
                    file.parent.mkdir(0o700, parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                    draft.write(secrets.token_hex(32) + "\n")
                    draft.flush()
                    os.fsync(draft.fileno())
                    with suppress(FileExistsError):  # Unlike a rename, it never replaces a key.
                        os.link(draft.name, file)
        except OSError as error:
            raise InputError(f"cannot create the tracer key {file}: {error.strerror}.") from None
        return cls.read(file)

    def bytes_for(self, subject: str, count: int) -> bytes:
        return hashlib.shake_256(self.secret + subject.encode(errors="replace")).digest(count)

    def normals(self, subjects: Iterable[str], count: int) -> Array:
        """A row of N(0, 1) draws per subject, by Box–Muller. NumPy's streams may change."""
        pairs = -(-count // 2)
        content = b"".join(self.bytes_for(f"noise {subject}", 8 * pairs) for subject in subjects)
        uniform = (np.frombuffer(content, "<u4").reshape(-1, 2, pairs) + 0.5) / 2**32
        radius, angle = np.sqrt(-2 * np.log(uniform[:, 0])), 2 * np.pi * uniform[:, 1]
        return np.hstack([radius * np.cos(angle), radius * np.sin(angle)])[:, :count]

    def digest(self, samples: Samples) -> str:
        """Of these samples' identities, labels and contents, in any order."""
        identities, total = samples.fingerprints(), hashlib.sha256(self.secret)
        for place in np.argsort(identities, kind="stable").tolist():
            one = samples[place : place + 1]
            total.update(f"{identities[place]} {one.counts()}".encode(errors="replace"))
            total.update(one.one(0).tobytes())
        return total.hexdigest()[:16]

    def witnesses(self, samples: Samples, count: int) -> tuple[str, ...]:
        """The digests of a few samples, chosen so that they stay the same as data is added."""
        marks = [self.bytes_for(f"mark {name}", 8).hex() for name in samples.fingerprints()]
        chosen = np.unique(marks, return_index=True)[1][:count].tolist()
        return tuple(self.digest(samples[place : place + 1]) for place in chosen)

    @property
    def name(self) -> str:
        return self.bytes_for("key", 8).hex()

    def seal(self, samples: Samples) -> KeyFingerprint:
        return KeyFingerprint(key=self.name, witnesses=self.witnesses(samples, WITNESSES))
