"""Compiling any workload's models, with no help from the workload."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, ModuleList
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from shapelog._torch.inductor import allow_recompiles
from shapelog._torch.tensors import weights_of

_FEWEST_LAYERS = 4  # of one class, for them to be compiled one by one


def outermost_models(step: Callable[[], Any]) -> list[Module]:
    """Runs one step to see which they are. A loss function on its own is left out."""
    running: list[Module] = []
    outermost: dict[Module, None] = {}

    def leave(module: Module, *_: Any) -> None:
        running.pop()
        if not running and any(True for _ in weights_of(module)):
            outermost[module] = None

    with (
        register_module_forward_pre_hook(lambda module, _: running.append(module)),
        register_module_forward_hook(leave, always_call=True),
    ):
        step()
    return list(outermost)


def compile_models(prepare: Callable[[], Any], step: Callable[[], Any]) -> None:
    """A language model's layers are compiled one by one, so that identical ones compile once."""
    prepare()
    for model in outermost_models(step):
        layers = _repeated_layers(model) if hasattr(model, "generate") else []
        for module in layers or [model]:
            module.forward = torch.compile(module.forward)  # `compile()` skips torch's own modules
        if layers:
            from shapelog.collect.suites.llm.cache import hide_layer_numbers

            hide_layer_numbers(layers)
            allow_recompiles(len(layers))  # in case they all differ
            _compile_the_rest(model, layers)


def _repeated_layers(model: Module) -> list[Module]:
    stacks = (stack for stack in model.modules() if isinstance(stack, ModuleList))
    layers = (stack for stack in stacks if len({type(layer) for layer in stack}) == 1)
    return list(max((s for s in layers if len(s) >= _FEWEST_LAYERS), key=_size, default=()))


def _size(module: Module) -> int:
    return sum(parameter.numel() for parameter in weights_of(module))


def _compile_the_rest(model: Any, layers: list[Module]) -> None:
    """The final norm and the loss, which are all that is worth fusing outside the layers."""
    inside = {part for layer in layers for part in layer.modules()}
    for module in model.modules():
        if module not in inside and "Norm" in type(module).__name__:
            module.forward = torch.compile(module.forward)
    if model.training and hasattr(model, "loss_function"):
        model.loss_function = torch.compile(model.loss_function)
