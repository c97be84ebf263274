"""Which of an op's results mean something."""

from shapelog.core.ops import traits
from shapelog.core.ops.families import family_of
from shapelog.core.ops.names import bare_name
from shapelog.core.signature import Signature

# Scratch space whose size and content a library chooses, by the position of the result.
_WORKSPACES = {"mkldnn_rnn_layer": (3,), "_cudnn_rnn": (3, 4), "cudnn_batch_norm": (3,)}


def is_defined(signature: Signature, index: int) -> bool:
    """False for workspaces, and for gradients that nobody asked for."""
    arguments = signature.arguments
    mask = arguments.get("output_mask") or arguments.get("grad_input_mask") or ()
    unwanted = index < len(mask) and not mask[index]
    return not unwanted and index not in _WORKSPACES.get(bare_name(signature.op), ())


def is_portable(signature: Signature, index: int) -> bool:
    """False for what an attention kernel saves for its backward pass, each in its own way."""
    if family_of(signature.op) != "sdpa" or "backward" in signature.op:
        return True
    return index == 0 and signature.op not in traits.RETURNS_ONLY_SAVED
