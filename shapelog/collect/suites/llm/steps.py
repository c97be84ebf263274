"""The two steps of generation: reading a prompt, and making one more token."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from shapelog.collect.suites.llm.cache import fill, is_plain, written_in_place
from shapelog.collect.suites.protocol import Skip

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def can_skip_logits(network: Any) -> bool:
    return "logits_to_keep" in inspect.signature(network.forward).parameters


@dataclass
class Prefiller:
    """Reads the prompt into a new cache, and computes logits for its last token only."""

    network: Any
    prompt: dict[str, Any]

    @torch.no_grad()
    @written_in_place()
    def __call__(self) -> Any:
        inputs = dict(self.prompt)
        if can_skip_logits(self.network):
            inputs["logits_to_keep"] = 1
        return self.network(**inputs, use_cache=True)


class Decoder:
    """Generates the one token that follows a full cache."""

    def __init__(self, network: Any, prompt: dict[str, Any]) -> None:
        self.network, self.prompt = network, prompt
        self.token = prompt["input_ids"][:, -1:].clone()
        self.state: dict[str, Any] = {}

    @torch.no_grad()
    @written_in_place()
    def fill_cache(self) -> None:
        self.state = {}  # frees the last step's cache first
        length = self.prompt["input_ids"].size(1)
        if length > 1 and self.prompt.keys() == {"input_ids"}:
            name, cache = self._cache_of_one_token()
            if is_plain(cache) and all(layer.keys is not None for layer in cache.layers):
                for layer in cache.layers:
                    fill(layer, layer.keys, layer.values, length)
                self.state = {name: cache, "input_ids": self.token}
                return
        output = Prefiller(self.network, self.prompt)()
        name, cache = cache_of(output)
        self.state = {name: cache, "input_ids": self.token}
        if "decoder_input_ids" in self.prompt:
            self.state["decoder_input_ids"] = self.state.pop("input_ids")
            self.state["encoder_outputs"] = (output.encoder_last_hidden_state,)

    @torch.no_grad()
    @written_in_place()
    def __call__(self) -> None:
        self.network(**self.state, use_cache=True)

    def _cache_of_one_token(self) -> tuple[str, Any]:
        return cache_of(self.network(input_ids=self.token, use_cache=True))


class UniformDecoder(Decoder):
    """For a model whose layers all cache the same shapes: only one need run to find them."""

    def _cache_of_one_token(self) -> tuple[str, Any]:
        body = self.network.model
        layers, body.layers = body.layers, body.layers[:1]
        name, cache = super()._cache_of_one_token()
        body.layers = layers
        first, *others = cache.layers
        for layer in others:
            layer.update(first.keys, first.values)
        return name, cache


def cache_of(output: Any) -> tuple[str, Any]:
    for name in _CACHE_NAMES:
        if name in output:
            return name, output[name]
    raise Skip("has no decode mode: it returns no cache")
