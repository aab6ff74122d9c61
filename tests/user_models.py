"""Small models and data sets with the quirks of those that users bring."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

LABELS = torch.arange(180) % 3


def _points(classes=3):
    noise = torch.randn(180, 8, generator=torch.Generator().manual_seed(1))
    return noise + 4 * torch.eye(8)[LABELS % classes], LABELS % classes


def _words():
    return (
        1
        + 4 * LABELS[:, None]
        + torch.randint(4, (180, 6), generator=torch.Generator().manual_seed(1))
    )


class Made(Dataset):
    def __init__(self, item, **attributes):
        self.item = item
        vars(self).update(attributes)

    def __len__(self):
        return 180

    def __getitem__(self, index):
        return self.item(index)


def points():
    return TensorDataset(*_points())


def two_kinds():
    return TensorDataset(*_points(2))


def words():
    return TensorDataset(_words(), LABELS)


def words_padded_with_15():
    return TensorDataset(_words().masked_fill(torch.arange(6) > 2 + LABELS[:, None], 15), LABELS)


def words_of_any_length():
    ids = _words()
    return Made(lambda i: (ids[i, : 3 + i % 4], LABELS[i]))


def words_by_name():
    ids = _words()
    return Made(lambda i: ({"input_ids": ids[i], "attention_mask": ids[i] > 0}, LABELS[i]))


def words_mask_label():
    return TensorDataset(_words(), torch.ones(180, 6, dtype=torch.int64), LABELS)


def records():
    inputs, labels = _points()
    return Made(lambda i: {"image": inputs[i], "label": int(labels[i]), "file": f"{i}.png"})


def one_hot():
    return TensorDataset(_points()[0], torch.eye(3)[LABELS])


def list_of_two():
    return random_split(points(), [0.7, 0.3])


def two_loaders():
    return [DataLoader(part, 16) for part in list_of_two()]


def index_before_label():
    return TensorDataset(_points()[0], torch.arange(180), LABELS)


def stale_targets():
    data = points()
    return Made(data.__getitem__, targets=sorted(LABELS.tolist()))


def unseedable():
    return torch.utils.data.Subset(points(), np.random.default_rng().permutation(180).tolist())


def classes_by_site(client_id):
    """Client 0 lacks the first class, and so numbers the others from 0."""
    (inputs, labels), first = _points(), int(client_id == "0")
    data = TensorDataset(inputs[labels >= first], labels[labels >= first] - first)
    data.classes = ["blue", "green", "red"][first:]
    return data


def pictures():
    return TensorDataset(torch.randn(24, 3, 32, 32), LABELS[:24])


def plain(num_classes, wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(8, 16)), nn.ReLU(), nn.Linear(16, num_classes))


class Around(nn.Module):
    def __init__(self, body, call):
        super().__init__()
        self.body, self.call = body, call

    def forward(self, inputs):
        return self.call(self, inputs)


def gives_dict(num_classes):
    return Around(plain(num_classes), lambda self, x: {"hidden": x, "logits": self.body(x)})


def gives_tuple_in_training(num_classes):
    return Around(
        plain(num_classes), lambda self, x: (self.body(x), x) if self.training else self.body(x)
    )


def one_logit():
    return nn.Linear(8, 1)


def _with_buffer(num_classes, value, **how):
    model = Around(plain(num_classes), lambda self, x: self.body(x * self.gain))
    model.register_buffer("gain", value, **how)
    return model


def bfloat_buffer(num_classes):
    return _with_buffer(num_classes, torch.ones(8, dtype=torch.bfloat16))


def random_unsaved_buffer(num_classes):
    return _with_buffer(num_classes, torch.randn(8), persistent=False)


class WithNotes(nn.Linear):
    def get_extra_state(self):
        return {"note": "no tensor"}

    def set_extra_state(self, state):
        pass


def extra_state(num_classes):
    return WithNotes(8, num_classes)


def tied(num_classes):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, num_classes))
    model[2].weight = model[0].weight
    return model


def frozen_body(num_classes):
    return nn.Sequential(
        nn.Linear(8, 512).requires_grad_(False), nn.Tanh(), nn.Linear(512, num_classes)
    )


def pruned(num_classes):
    return plain(num_classes, lambda layer: prune.identity(layer, "weight"))


def weight_normed(num_classes):
    with warnings.catch_warnings(action="ignore"):
        return plain(num_classes, nn.utils.weight_norm)


def with_softmax(num_classes):
    return nn.Sequential(plain(num_classes), nn.Softmax(1))


def scripted(num_classes):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(plain(num_classes))


def half(num_classes):
    return plain(num_classes).half()


def squeezing(num_classes):
    return Around(plain(num_classes), lambda self, x: self.body(x).squeeze())


class CudnnLstm(nn.LSTM):
    """As cuDNN's, it gives no gradient in evaluation mode."""

    def forward(self, inputs):
        assert self.training or not torch.is_grad_enabled()
        return super().forward(inputs)


class Reader(nn.Module):
    def __init__(self, num_classes, first=None):
        super().__init__()
        self.first, self.head = (
            first or nn.Embedding(16, 8, padding_idx=0),
            nn.Linear(8, num_classes),
        )
        self.lstm = CudnnLstm(8, 8, batch_first=True)

    def forward(self, inputs):
        return self.head(self.lstm(self.first(inputs))[0].mean(1))


def series_reader(num_classes, input_shape):
    return Reader(num_classes, nn.Linear(input_shape[-1], 8))


class Attender(nn.Module):
    def __init__(self, num_classes, padding=0):
        super().__init__()
        self.words, self.head, self.padding = (
            nn.Embedding(16, 8),
            nn.Linear(8, num_classes),
            padding,
        )
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1
        )

    def forward(self, input_ids, attention_mask=None):
        padded = input_ids == self.padding if attention_mask is None else attention_mask == 0
        return self.head(self.encoder(self.words(input_ids), src_key_padding_mask=padded)[:, 0])


def attender_padded_with_15(num_classes):
    return Attender(num_classes, 15)
