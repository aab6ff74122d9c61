"""What really happened in a history, noted at the sites and at the disk, and never from a manifest.

The sites' readings of a model are scripted, so that any verdict can be had of a tiny one.
"""

import hashlib
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from clients.protocol.instructions import Trace
from fugas_app.store.files import sha256_of
from fugas_app.store.tensors import read_model

FIRST = {"north": 0, "south": 100, "west": 200, "east": 300}
"""Each site's first serial number. A sample is a site and a serial number."""
CLEAR = 7
Z_BY_MOOD = {"faint": 2.4, "stays": CLEAR, "overshoots": -CLEAR}
"""The tracer's z on unlearned data. In any other mood, it is 0."""
ACCURACY_BY_MOOD = {"harms": 0, "unmeasured": None}


def name_of(weights):
    return hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest()


def all_of(site):
    return {(site, FIRST[site] + place) for place in range(100)}


def serials(samples):
    return {serial for _, serial in samples}


class Truth:
    """Models are known by the digest of their weights, and files by that of their bytes."""

    def __init__(self):
        self.learnt, self.model_in = {}, {}
        """By model, every sample that led to it. By file, its model."""
        self.folders = []
        """The run's trainings and attempts, in the order in which they began to write."""
        self.readings, self.accuracy = defaultdict(dict), {}
        """By model: the z that sites gave for each set of samples, and its accuracy."""
        self.summed = {}
        """By the digest of an exact head's sums, the serial numbers in them."""
        self.mood, self.old = None, set()
        """How the sites read a new model, and the models that are not new."""
        self.barred, self.trespasses = set(), set()
        self.has_copies = False

    def begin(self, mood, barred):
        self.mood, self.barred, self.old = mood, barred, set(self.model_in.values())

    def note_use(self, samples):
        """A site has trained on these. Another site's copy of barred data is not barred."""
        barred = serials(self.barred)
        used = {sample for sample in samples if sample[1] in barred}
        self.trespasses |= used & self.barred if self.has_copies else used

    def trace(self, model, samples, earlier=False):
        """A site's reading. `earlier` is for the data of a request other than the present one."""
        is_learnt = bool(self.learnt[model] & samples)
        if earlier:
            is_read = any(samples & part for part in self.readings[model])
            z = CLEAR * (is_learnt and self.mood == "returns" and not is_read)
        elif model in self.old:
            z = CLEAR * is_learnt
        else:
            z = Z_BY_MOOD.get(self.mood, 0) if is_learnt else CLEAR * (self.mood == "leaks")
        z = self.readings[model].setdefault(frozenset(samples), z)
        return Trace(score=z, variance=1, samples=len(samples))

    def accuracy_of(self, model):
        return self.accuracy.setdefault(
            model, 1 if model in self.old else ACCURACY_BY_MOOD.get(self.mood, 1)
        )

    def is_clean(self, file_digest, samples):
        """Whether a model never met these samples, at any site."""
        return not serials(self.learnt[self.model_in[file_digest]]) & serials(samples)

    @contextmanager
    def watching(self, out, on_model):
        """Note each file as it is written, since a command may delete it again before it ends."""
        replace = Path.replace

        def noted(draft, file):
            replace(draft, file)
            folder = file.relative_to(out).parts[0] if file.is_relative_to(out) else ""
            if folder.startswith(("training-", "request-")) and folder not in self.folders:
                self.folders.append(folder)
            if folder and file.name in ("model.safetensors", "initial.safetensors"):
                self.model_in[sha256_of(file)] = name_of(weights := read_model(file))
                on_model(file, weights)

        with mock.patch.object(Path, "replace", noted):
            yield
