"""How the server names a person to a site without keeping their id.

The id is encrypted to the site's public key as soon as it is typed, with HPKE (RFC 9180). That is
randomised, so the server cannot test a guess against what it stores.
"""

from base64 import b64decode, b64encode

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import NonNegativeInt

from clients.protocol.base_models import Instruction

MOST_ID_BYTES = 256
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_BLOCK = 64
"""An id is padded to a multiple of so many bytes, which hides its length."""


class SealedId(Instruction):
    """A person's id, which only the holders of one key can read."""

    key: str
    """The public key that it is encrypted to."""
    box: str

    @classmethod
    def of(cls, person: str, key: str) -> "SealedId":
        """Encrypt an id to a public key."""
        text = person.encode(errors="replace")
        padded = text + b"\0" * (-len(text) % _BLOCK)
        box = _SUITE.encrypt(padded, X25519PublicKey.from_public_bytes(b64decode(key)))
        return cls(key=key, box=b64encode(box).decode())

    def opened(self, key: X25519PrivateKey) -> str:
        """Decrypt the id."""
        return _SUITE.decrypt(b64decode(self.box), key).rstrip(b"\0").decode()


class Sighting(Instruction):
    """What a site found when it first looked for a person. Digests are keyed, and hold no id."""

    rows: NonNegativeInt = 0
    contents: str = ""
    """Digests of the person's samples, which keep them out under another id too."""
    look_alikes: str = ""
    """Digests of the site's other ids that differ only in case, spaces or leading zeros."""
    rival: str | None = None
    """Another column that has this id in other rows, if the run does not name its id column."""
    same_as: str | None = None
    """The first request that named this person, if there is an earlier one."""


class Barred(Instruction):
    """The people whom a site must leave out, each under the name of their request."""

    ids: dict[str, SealedId] = {}
    sightings: dict[str, Sighting] = {}
    """What this site reported of them."""
    asked: list[str] = []
    """The requests of which the server wants a sighting now."""
