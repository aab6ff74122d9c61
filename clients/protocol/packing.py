"""Pack a model's arrays into one, to send it faster between real processes.

Flower moves each array as two objects, and each object takes a request on every hop.
"""

import json
from itertools import accumulate, pairwise

from flwr.common import Parameters

_JOINED = "fugas.joined "


def is_joined(parameters: Parameters) -> bool:
    """Tell whether these parameters were packed by `joined`."""
    return parameters.tensor_type.startswith(_JOINED)


def joined(parameters: Parameters) -> Parameters:
    """Pack all tensors into one, and note their sizes in the tensor type."""
    contents = json.dumps([parameters.tensor_type, *map(len, parameters.tensors)])
    return Parameters([b"".join(parameters.tensors)], _JOINED + contents)


def parted(parameters: Parameters) -> Parameters:
    """Undo `joined`. Parameters that were not packed are returned as they are."""
    if not is_joined(parameters):
        return parameters
    kind, *sizes = json.loads(parameters.tensor_type.removeprefix(_JOINED))
    (whole,) = parameters.tensors
    if sum(sizes) != len(whole):
        raise ValueError("the arrays are not as long as stated")
    return Parameters([whole[a:b] for a, b in pairwise(accumulate(sizes, initial=0))], kind)
