"""From `--suite` and `--models` to suites and model names."""

from pathlib import Path

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.globs import match_names, split_list
from shapelog.collect.suites.builtin import PREFIXES, Builtin
from shapelog.collect.suites.llm import Llm
from shapelog.collect.suites.protocol import Suite
from shapelog.collect.suites.torchbench import Torchbench, find_checkout, find_detectron2

SUITES = ("auto", "torchbench", "builtin", "llm")


def find_suite(name: str, checkout: Path | None = None, detectron2: Path | None = None) -> Suite:
    """The suite of this name. `auto` is torchbench if there is a checkout of it."""
    if name not in SUITES:
        raise unknown("suite", name, SUITES)
    if name == "llm":
        return Llm()
    if name != "builtin" and (found := find_checkout(checkout)):
        return Torchbench(found, find_detectron2(detectron2))
    if name == "torchbench":
        raise ShapeLogError(
            "no torchbench found; name a checkout of github.com/pytorch/benchmark with "
            "--torchbench or $TORCHBENCH_DIR, or use --suite builtin"
        )
    return Builtin(Path.cwd())


def choose_models(suite: Suite, models: str) -> list[tuple[Suite, str]]:
    """`all` and globs range over the suite's core models; any other must be named in full."""
    if not split_list(models):
        raise ShapeLogError("no model given; use --models all, or see `shapelog models`")
    core = suite.models()
    chosen: dict[str, Suite] = {}
    for term in split_list(models):
        if term.startswith(PREFIXES):
            chosen[term] = Builtin(Path.cwd())
            continue
        if term in Llm().models():  # no other suite has these names
            chosen[term] = Llm()
            continue
        is_region = term == "all" or any(mark in term for mark in "*?[")
        known = core if is_region else [*core, *suite.other_models()]
        chosen.update(dict.fromkeys(match_names("model", [term], known), suite))
    return [(source, name) for name, source in chosen.items()]
