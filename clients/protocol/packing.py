"""A model's arrays as one, for the way between real processes.

Flower moves each array as two objects, and each object takes a request on every hop.
"""

import json
from itertools import accumulate, pairwise

from flwr.common import Parameters

_JOINED = "fugas.joined "


def is_joined(parameters: Parameters) -> bool:
    return parameters.tensor_type.startswith(_JOINED)


def joined(parameters: Parameters) -> Parameters:
    contents = json.dumps([parameters.tensor_type, *map(len, parameters.tensors)])
    return Parameters([b"".join(parameters.tensors)], _JOINED + contents)


def parted(parameters: Parameters) -> Parameters:
    """The inverse of `joined`. Other parameters pass as they are."""
    if not is_joined(parameters):
        return parameters
    kind, *sizes = json.loads(parameters.tensor_type.removeprefix(_JOINED))
    (whole,) = parameters.tensors
    if sum(sizes) != len(whole):
        raise ValueError("the arrays are not as long as stated")
    return Parameters([whole[a:b] for a, b in pairwise(accumulate(sizes, initial=0))], kind)
