"""Tensor parallelism: cutting a model down to rank 0's part, and adding its collectives.

The cuts follow the library's `tp_plan`. They are made on plain tensors, because the library's own
DTensor code can neither replicate KV heads nor split the inside of an expert.
"""

import math
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from shapelog._util.errors import ShapeLogError
from shapelog.collect.suites.llm import collectives
from shapelog.collect.suites.llm.experts import expert_layers, projection_names
from shapelog.collect.suites.llm.versions import require_transformers_5
from shapelog.collect.suites.protocol import Request

# Serving engines split these models' heads, though the library's plan does not.
_ADDED_PLANS = {
    "gpt_oss": {
        "*.self_attn.[qkv]_proj": "colwise",
        "*.self_attn.o_proj": "rowwise",
        "*.self_attn": "sinks",
    }
}
_KV_PROJECTIONS = ("k_proj", "v_proj")
_SPLIT_SIZES = {
    "num_attention_heads": "attention heads",
    "intermediate_size": "MLP features",
    "moe_intermediate_size": "features in each expert",
}


def check_sizes(config: Any, request: Request) -> None:
    """Refuses a `--tp` that the config rules out, before anything is built."""
    ranks = request.tp or 1
    if ranks == 1:
        return
    require_transformers_5("--tp")
    config = config.get_text_config()
    if not config.base_model_tp_plan:
        raise ShapeLogError(
            f"transformers has no tensor-parallel plan for {request.model}; leave out --tp"
        )
    sizes = {noun: getattr(config, name, None) for name, noun in _SPLIT_SIZES.items()}
    known = {noun: size for noun, size in sizes.items() if isinstance(size, int)}
    kv_heads = getattr(config, "num_key_value_heads", None) or 1

    def obstacle(count: int) -> str | None:
        for noun, size in known.items():
            if size % count:
                return f"{size} {noun}"
        return f"{kv_heads} KV heads" if kv_heads % count and count % kv_heads else None

    if cause := obstacle(ranks):
        most = known.get("attention heads", ranks)
        usable = ", ".join(str(count) for count in range(1, most + 1) if not obstacle(count))
        raise ShapeLogError(
            f"--tp {ranks} cannot split the {cause} of {request.model}; choose from {usable}"
        )


def shard(network: Any, request: Request) -> set[str]:
    """Cuts the network in place. Gives the caveats that follow."""
    if (request.tp or 1) == 1:
        return set()
    check_sizes(network.config, request)
    config = network.config.get_text_config()
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    plan = _ADDED_PLANS.get(config.model_type, {}) | network.tp_plan
    rank = _Rank(request, config)
    for name, module in network.named_modules():
        for pattern, style in plan.items():
            if fnmatchcase(name, pattern):
                rank.apply(style, name, module)
                break
        rank.regroup_heads(module)
    for layer in expert_layers(network):
        rank.split_experts(layer)
    if is_tied and head.weight.shape == embedding.weight.shape:
        head.weight = embedding.weight
    return {"group"}


class _Rank:
    """Applies each style of a plan to a module."""

    def __init__(self, request: Request, config: Any) -> None:
        self.model, self.config = request.model, config
        self.ranks = request.tp or 1
        self.group = collectives.Group(self.ranks)
        self.kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self.hooked: set[nn.Parameter] = set()

    def apply(self, style: str, name: str, module: Any) -> None:
        if style in ("colwise", "unit_colwise") and name.endswith(_KV_PROJECTIONS):
            self._split_kv_heads(module)
        elif style in ("colwise", "unit_colwise"):
            self._split_outputs(module, self._share(module.out_features))
        elif style in ("colwise_gather_output", "colwise_rep"):
            self._split_and_gather_outputs(module)
        elif style in ("rowwise", "unit_rowwise"):
            self._split_inputs(module)
        elif style in ("rowwise_split_input", "rowwise_rep"):
            self._split_inputs(module)
            module.register_forward_pre_hook(lambda _, args: self.group.scatter(args[0]))
        elif style == "embedding_rowwise":
            self._split_vocabulary(module)
        elif style == "replicated_with_grad_allreduce":
            module.register_forward_pre_hook(self._sum_parameter_gradients)
        elif style == "mla_kv_a_proj":
            module.register_forward_hook(self._sum_rotary_gradient)
        elif style == "sinks":
            _keep(module, "sinks", 0, self._share(module.sinks.size(0)))
        elif style != "replicate" and module not in expert_layers(module):
            raise ShapeLogError(
                f"the plan of {self.model} splits {name} as {style!r}, which shapelog cannot "
                "follow; use `shapelog record --world-size` on a script that loads the model"
            )

    def regroup_heads(self, module: Any) -> None:
        """With replicated KV heads, all of a rank's query heads share its one KV head."""
        if hasattr(module, "k_proj") and self.kv_heads < self.ranks:
            module.num_key_value_groups = self._share(self.config.num_attention_heads)

    def split_experts(self, layer: Any) -> None:
        """Every rank holds a slice of every expert, as if each were a dense MLP."""
        up, down = projection_names(layer)
        outputs, inputs = (2, 1) if layer.is_transposed else (1, 2)
        features = self._share(getattr(layer, up).size(outputs))
        _keep(layer, up, outputs, features)
        _keep(layer, f"{up}_bias", 1, features)
        _keep(layer, down, inputs, self._share(getattr(layer, down).size(inputs)))

        def enter(_: nn.Module, args: tuple) -> tuple:
            hidden_states, chosen, weights = args
            return self.group.copy(hidden_states), chosen, self.group.copy(weights)

        layer.register_forward_pre_hook(enter)
        layer.register_forward_hook(lambda _, args, output: self.group.sum(output))

    def _share(self, size: int) -> int:
        if size % self.ranks:
            raise ShapeLogError(
                f"--tp {self.ranks} cannot split a layer of {size} features in {self.model}; "
                "choose a size that divides it"
            )
        return size // self.ranks

    def _split_outputs(self, linear: nn.Linear, features: int) -> None:
        _keep(linear, "weight", 0, features)
        _keep(linear, "bias", 0, features)
        linear.register_forward_pre_hook(lambda _, args: self.group.copy(args[0]))

    def _split_kv_heads(self, linear: nn.Linear) -> None:
        self._split_outputs(linear, linear.out_features // min(self.kv_heads, self.ranks))
        if self.kv_heads < self.ranks:  # each replica sees the gradient of only its own queries
            linear.register_forward_hook(lambda _, args, output: self.group.copy(output))

    def _split_and_gather_outputs(self, linear: nn.Linear) -> None:
        """A vocabulary need not divide evenly: the last rank's part is padded."""
        whole = linear.out_features
        self._split_outputs(linear, math.ceil(whole / self.ranks))

        def gather(_: nn.Module, args: tuple, output: Tensor) -> Tensor:
            output = self.group.gather(output)
            return output if output.size(-1) == whole else output[..., :whole].contiguous()

        linear.register_forward_hook(gather)

    def _split_inputs(self, linear: Any) -> None:
        _keep(linear, "weight", 1, self._share(linear.in_features))
        linear.bias_after_sum, linear.bias = linear.bias, None  # or every rank would add it

        def add_up(_: nn.Module, args: tuple, output: Tensor) -> Tensor:
            output = self.group.sum(output)
            return output if linear.bias_after_sum is None else output + linear.bias_after_sum

        linear.register_forward_hook(add_up)

    def _split_vocabulary(self, embedding: nn.Embedding) -> None:
        rows = math.ceil(embedding.num_embeddings / self.ranks)
        _keep(embedding, "weight", 0, rows)
        if (embedding.padding_idx or 0) >= rows:
            embedding.padding_idx = None
        look_up = embedding.forward

        def forward(ids: Tensor) -> Tensor:
            elsewhere = ids >= rows
            vectors = look_up(ids.masked_fill(elsewhere, 0))
            return self.group.sum(vectors.masked_fill(elsewhere.unsqueeze(-1), 0))

        embedding.forward = forward  # type: ignore[method-assign,assignment]

    def _sum_parameter_gradients(self, module: nn.Module, args: tuple) -> None:
        """The hooks wait for the first call, since the weights are drawn after the cutting."""
        if torch.compiler.is_compiling():  # an eager step has come first
            return
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and parameter not in self.hooked:
                self.hooked.add(parameter)
                parameter.register_hook(self.group.sum)

    def _sum_rotary_gradient(self, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        """The rotary part of a latent key goes straight to each rank's own heads."""
        if not output.requires_grad:
            return output
        latent, rotary = output.tensor_split([-self.config.qk_rope_head_dim], dim=-1)
        return torch.cat([latent, self.group.copy(rotary)], dim=-1)


def _keep(module: nn.Module, name: str, dim: int, size: int) -> None:
    """Keeps the start of a parameter, if the module has it, and frees the rest."""
    if (whole := getattr(module, name, None)) is not None:
        part = whole.detach().narrow(dim, 0, size).clone(memory_format=torch.contiguous_format)
        setattr(module, name, nn.Parameter(part))
