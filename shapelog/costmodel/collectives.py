"""Collectives and point-to-point calls. Each rank passes parts of a buffer to the next."""

from typing import NamedTuple

import numpy as np

from shapelog.core.cards import Card
from shapelog.core.ops.collective import KINDS, kind_of
from shapelog.costmodel.calls import Array, Calls
from shapelog.costmodel.hardware import Constants

SLOW_PATHS = {"crosses_nodes": "its group spans several nodes, and the network is the slower link"}

# The group of constants for each of `KINDS`. The last two were not measured.
GROUPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "all_gather", "all_to_all")
_GPUS_PER_NODE = 8
_NETWORK_SHARE = 0.85  # of its datasheet rate, assumed
_NETWORK_HOP_US = 5  # assumed


class Work(NamedTuple):
    """What the time of some collectives depends on."""

    kind: Array  # its place in `KINDS`
    ranks: Array
    nodes: Array
    bytes: Array  # of the whole buffer
    crosses_nodes: Array


def takes(calls: Calls) -> Array:
    return calls.in_family("collective")


def group_sizes(calls: Calls) -> Array:
    """As recorded, or else as the arguments or the run tell. NaN where none of them does."""
    stated = np.array([call.sizes.get("ranks", np.nan) for call in calls.parsed()], float)
    return np.where(np.isnan(stated), calls.number("tp"), stated)


def describe(calls: Calls) -> Work:
    ranks = np.nan_to_num(group_sizes(calls), nan=_GPUS_PER_NODE)
    nodes = calls.given("nodes")
    nodes = np.where(np.isnan(nodes), np.ceil(ranks / _GPUS_PER_NODE), nodes)
    kinds = np.array([KINDS.index(kind_of(op)) for op in calls.rows["op"].to_pylist()])
    return Work(kinds, ranks, nodes, calls.number("bytes", default=0), nodes > 1)


def time_us(work: Work, card: Card, constants: Constants) -> Array:
    def fit(name: str) -> Array:
        return np.array([constants[group][name] for group in GROUPS])[work.kind]

    def are(*kinds: str) -> Array:
        return np.isin(work.kind, list(map(KINDS.index, kinds)))

    rounds = 1 + are("all_reduce")  # a reduce-scatter, and then an all-gather
    others = np.where(are("broadcast", "point_to_point"), 1, 1 - 1 / work.ranks)
    sent = rounds * work.bytes * others
    neighbours = np.maximum(work.ranks / work.nodes, 1)
    share = fit("link") * (neighbours / _GPUS_PER_NODE) ** np.log(fit("growth"))
    inside = sent / (card.link_gb_per_second * 1e3 * share) * (neighbours > 1)
    # A ring leaves a node through all of its members' adapters. An all-to-all has no ring.
    outward = np.where(are("all_to_all"), work.bytes * (1 - 1 / work.nodes), sent / neighbours)
    across = outward / (card.network_gb_per_second * 1e3 * _NETWORK_SHARE) * work.crosses_nodes
    start = fit("latency_us") + fit("step_us") * neighbours + fit("ramp_us") * np.sqrt(sent / 2**20)
    hops = rounds * _NETWORK_HOP_US * (work.nodes - 1)
    return (start + hops + np.maximum(inside, across)) * (work.ranks > 1)
