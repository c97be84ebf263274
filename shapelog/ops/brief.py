"""A signature in a few words, in its field's terms."""

from typing import Any

from shapelog.ops import family_of, named_sizes, packet_of
from shapelog.signature import Signature

SHORT_ID = 8  # digits of an id that tables show, and that OPS accepts
_SHORT_OPS = {
    "_scaled_dot_product_": "",
    "_attention": "",
    "convolution": "conv",
    "backward": "bwd",
}


def short_op(op: str) -> str:
    """`aten._scaled_dot_product_flash_attention_backward.default` gives `flash_bwd`."""
    if not op.startswith("aten."):
        return packet_of(op)
    name = packet_of(op).removeprefix("aten.")
    for long, short in _SHORT_OPS.items() if family_of(op) in ("sdpa", "conv") else ():
        name = name.replace(long, short)
    return name


def joined(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _one_if_alike(sizes: tuple[int, ...]) -> str:
    return joined(sizes[:1] if len(set(sizes)) == 1 else sizes)


def size_cells(signature: Signature) -> dict[str, Any]:
    """Table cells by header. Empty for an op that has no named sizes."""
    sizes: dict[str, Any] = named_sizes(signature)
    if "m" in sizes:
        form = "".join("T" if sizes[name] else "N" for name in ("trans_a", "trans_b"))
        return {"B": sizes["batch"], "M": sizes["m"], "N": sizes["n"], "K": sizes["k"], "T": form}
    if "heads" in sizes:
        heads, kv_heads = sizes["heads"], sizes["kv_heads"]
        options = "".join(name[0] for name in ("causal", "masked", "dropout") if sizes[name])
        return {
            "B": sizes["batch"],
            "H": heads if heads == kv_heads else f"{heads}/{kv_heads}",
            "Lq": sizes["q_len"],
            "Lkv": sizes["kv_len"],
            "D": sizes["head_dim"],
            "opt": options,
        }
    if "kernel" in sizes:
        return {
            "B": sizes["batch"],
            "Cin": sizes["in_channels"],
            "Cout": sizes["out_channels"],
            "size": _one_if_alike(sizes["size"]),
            "k": _one_if_alike(sizes["kernel"]),
            "s": _one_if_alike(sizes["stride"]) + ("T" if sizes["transposed"] else ""),
            "g": sizes["groups"],
        }
    return {}


def main_dtype(signature: Signature) -> str:
    tensors = (*signature.input_tensors, *signature.output_tensors)
    return next((t.dtype for t in tensors if t.is_floating), tensors[0].dtype if tensors else "")


def brief(signature: Signature) -> str:
    """`2048x768x3072 NT bf16`, or for most ops their tensors."""
    cells = size_cells(signature)
    if "M" in cells:
        batch = f"{cells['B']}*" if cells["B"] != 1 else ""
        text = batch + "{M}x{N}x{K} {T}".format(**cells)
    elif "H" in cells:
        text = "{B}x{H}x{Lq}x{Lkv}x{D} {opt}".format(**cells).rstrip()
    elif cells:
        groups = f" g{cells['g']}" if cells["g"] != 1 else ""
        text = "{B}x{Cin}>{Cout} @{size} k{k} s{s}".format(**cells) + groups
    else:
        tensors = signature.input_tensors or signature.output_tensors
        more = f" +{len(tensors) - 3}" if len(tensors) > 3 else ""
        return " ".join(f"{t.dtype}[{','.join(map(str, t.shape))}]" for t in tensors[:3]) + more
    return f"{text} {main_dtype(signature)}"


def some_models(models: list[str], most: int = 1) -> str:
    return ", ".join(models[:most]) + (f" +{len(models) - most}" if len(models) > most else "")
