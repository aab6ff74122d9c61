"""Share a pooled data set among clients. Each client's test data has its training data's mix."""

from dataclasses import replace

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import Array, Samples, Stream
from clients.data.site import Site
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import derive_seed

MOST_DRAWS = 100


def split_pool(pool: Site, data: DataSettings, clients: int, seed: int) -> list[Site]:
    """Split a pool among the clients "0", "1" and so on, in the way that `data.split` names."""
    rng = np.random.default_rng(derive_seed(seed, "split"))
    if data.merge_test:
        pool = _merged(pool, data.holdout, rng)
    train = _subset(pool.train, data.train_size, "data.train-size", rng)
    test = _subset(pool.test, data.test_size, "data.test-size", rng)
    if clients > len(train):
        raise InputError(
            f"{len(train):,} training samples cannot serve {clients:,} clients. "
            "Lower clients, or raise data.train-size."
        )
    if data.split == "iid":
        owners = [_deal(samples.labels, clients) for samples in (train, test)]
    else:
        if data.split == "dirichlet":
            shares = _dirichlet_shares(train, clients, data.alpha, rng)
        elif data.split == "shards":
            shares = _shard_shares(train, clients, data.classes_per_client, rng)
        else:
            shares = _overlap_shares(train, clients)
        owners = [_apportion(samples.labels, shares) for samples in (train, test)]
    return [
        replace(pool, train=train[owners[0] == k], test=test[owners[1] == k], client=str(k))
        for k in range(clients)
    ]


def _merged(pool: Site, holdout: float, rng: np.random.Generator) -> Site:
    """Join a data set's training and test parts, and hold out a share of the whole anew."""
    train, test = pool.train, pool.test
    if pool.holds_out:
        return pool
    if pool.table or isinstance(train.source, Stream) or train.targets is not None:
        raise InputError("data.merge-test is for arrays of images or numbers. Unset it.")
    labels = np.concatenate([train.labels, test.labels])
    inputs = np.concatenate([train.inputs(), test.inputs()])
    whole = Samples(inputs, np.arange(len(labels)), labels, train.classes)
    held = rng.permutation(len(whole)) < round(holdout * len(whole))
    return replace(pool, train=whole[~held], test=whole[held])


def _subset(samples: Samples, size: int | None, key: str, rng: np.random.Generator) -> Samples:
    if size is not None and size > len(samples):
        raise InputError(f"{key} is {size:,}, but there are only {len(samples):,}. Lower it.")
    return samples[rng.permutation(len(samples))[:size]]


def _deal(labels: Array, clients: int) -> Array:
    """Deal class by class, like cards, which gives every client the same mix."""
    owners = np.empty(len(labels), dtype=np.int64)
    owners[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % clients
    return owners


def _apportion(labels: Array, shares: Array) -> Array:
    owners = np.empty(len(labels), dtype=np.int64)
    for label, share in enumerate(shares):
        members = np.flatnonzero(labels == label)
        positions = (np.arange(len(members)) + 0.5) / max(len(members), 1)
        owners[members] = np.searchsorted(np.cumsum(share)[:-1], positions, side="right")
    return owners


def _dirichlet_shares(
    train: Samples, clients: int, alpha: float, rng: np.random.Generator
) -> Array:
    for _ in range(MOST_DRAWS):
        shares = rng.dirichlet(np.full(clients, alpha), size=len(train.classes))
        sizes = np.bincount(_apportion(train.labels, shares), minlength=clients)
        if sizes.min() > 0:
            # Client 0 is the one that forgets by default, so it should be of typical size.
            return shares[:, np.argsort(np.abs(sizes - sizes.mean()), kind="stable")]
    raise InputError(
        f"each of {MOST_DRAWS} Dirichlet draws left one of the {clients} clients without data. "
        "Raise data.alpha or data.train-size, or lower clients."
    )


def _shard_shares(train: Samples, clients: int, each: int, rng: np.random.Generator) -> Array:
    """Each client takes the classes that have the fewest holders so far."""
    classes = np.unique(train.labels)
    if not each <= len(classes) <= each * clients:
        raise InputError(
            f"{clients} clients with data.classes-per-client={each} cannot share {len(classes)} "
            f"classes. Set it from {-(-len(classes) // clients)} to {len(classes)}."
        )
    held = np.zeros((len(train.classes), clients))
    for client in range(clients):
        rank = held[classes].sum(axis=1) + rng.random(len(classes))
        held[classes[np.argsort(rank)[:each]], client] = 1
    if (np.bincount(train.labels, minlength=len(held)) < held.sum(axis=1)).any():
        raise InputError(f"a class has too few samples for {clients} clients. Lower clients.")
    return held / held.sum(axis=1, keepdims=True).clip(min=1)


def _overlap_shares(train: Samples, clients: int) -> Array:
    """Client 0 holds 90% of the first class, all of the second, and nothing else."""
    if len(train.classes) < 3 or clients < 2:
        raise InputError('data.split "overlap" needs at least three classes and two clients.')
    first = np.zeros((len(train.classes), 1))
    first[:2, 0] = 0.9, 1.0
    shares = np.hstack([first, np.repeat((1 - first) / (clients - 1), clients - 1, axis=1)])
    if np.bincount(_apportion(train.labels, shares), minlength=clients).min() == 0:
        raise InputError(f"the data cannot serve {clients} clients in this split. Lower clients.")
    return shares
