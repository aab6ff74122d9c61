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


def user_key_file() -> Path:
    """Return the file of the key that serves this user's nodes if they name none."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fugas/site.key"


@dataclass(frozen=True)
class SiteKey:
    """A secret that never leaves its site, and from which keyed digests and noise are derived."""

    secret: bytes = field(repr=False)

    @classmethod
    def simulated(cls, seed: int, client: str) -> "SiteKey":
        """Derive the key of a simulated client from the run's seed, so that a run repeats."""
        return cls(hashlib.sha256(f"tracer {seed} {client}".encode(errors="replace")).digest())

    @classmethod
    def read(cls, file: Path) -> "SiteKey":
        """Read a key from a file of 64 hexadecimal digits."""
        text = read_text(file, 1 << 20).strip()
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise InputError(
                f"{file} is not a secret key, which has 64 hexadecimal digits. Restore it from a "
                "backup, or name another file."
            )
        return cls(bytes.fromhex(text))

    @classmethod
    def read_or_create(cls, file: Path, make_folder: bool = False) -> "SiteKey":
        """Read the key in `file`, after writing a random one there if the file is missing."""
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

    @classmethod
    def of_this_user(cls, client: str) -> "SiteKey":
        """Derive a client's key from one in the user's state folder, which is made on first use."""
        own = cls.read_or_create(user_key_file(), make_folder=True)
        return cls(own.bytes_for(f"client {client}", 32))

    def bytes_for(self, subject: str, count: int) -> bytes:
        """Derive `count` bytes that depend only on the key and on `subject`."""
        return hashlib.shake_256(self.secret + subject.encode(errors="replace")).digest(count)

    def normals(self, subjects: Iterable[str], count: int) -> Array:
        """Draw a row of `count` standard normal numbers for each subject.

        It uses the Box–Muller transform, since NumPy's random streams may change between versions.
        """
        pairs = -(-count // 2)
        content = b"".join(self.bytes_for(f"noise {subject}", 8 * pairs) for subject in subjects)
        uniform = (np.frombuffer(content, "<u4").reshape(-1, 2, pairs) + 0.5) / 2**32
        radius, angle = np.sqrt(-2 * np.log(uniform[:, 0])), 2 * np.pi * uniform[:, 1]
        return np.hstack([radius * np.cos(angle), radius * np.sin(angle)])[:, :count]

    def digest(self, samples: Samples) -> str:
        """Compute a keyed digest of the samples' identities, labels and inputs, in any order."""
        identities, total = samples.fingerprints(), hashlib.sha256(self.secret)
        for place in np.argsort(identities, kind="stable").tolist():
            one = samples[place : place + 1]
            total.update(f"{identities[place]} {one.counts()}".encode(errors="replace"))
            total.update(one.one(0).tobytes())
        return total.hexdigest()[:16]

    def witnesses(self, samples: Samples, count: int) -> tuple[str, ...]:
        """Compute the digests of a few samples, chosen so that added data seldom changes them."""
        marks = [self.bytes_for(f"mark {name}", 8).hex() for name in samples.fingerprints()]
        chosen = np.unique(marks, return_index=True)[1][:count].tolist()
        return tuple(self.digest(samples[place : place + 1]) for place in chosen)

    @property
    def name(self) -> str:
        """A public name for the key, which does not reveal it."""
        return self.bytes_for("key", 8).hex()

    def fingerprint(self, samples: Samples) -> KeyFingerprint:
        """Make the record by which the site can later recognise this key and these samples."""
        return KeyFingerprint(key=self.name, witnesses=self.witnesses(samples, WITNESSES))
