"""What a comparison comes to over all its signatures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shapelog.bench.replay.passes import counted_once, with_their_forwards
from shapelog.bench.replay.results import Result
from shapelog.bench.replay.stats import Verdict


@dataclass(frozen=True)
class Total:
    """A count-weighted speed-up, and how much of the selection it rests on."""

    overall: float
    by_model: dict[str, float]
    signatures: int
    share_of_calls: float
    share_of_flops: float | None


def by_signature(results: Iterable[Result]) -> list[list[Result]]:
    """Each signature's results, in the order of the implementations."""
    groups = defaultdict(list)
    for result in results:
        groups[result.key].append(result)
    return list(groups.values())


def by_position(results: Iterable[Result]) -> dict[int, list[Result]]:
    """Each implementation's results, the baseline's first."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: result.position):
        groups[result.position].append(result)
    return dict(groups)


def total(own: Sequence[Result], baselines: Sequence[Result]) -> Total | None:
    """Of one implementation, on the signatures where it was compared with a baseline."""
    medians = {result.key: result.median_us for result in baselines if result.median_us}
    compared = [result for result in own if result.speedup and result.key in medians]
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for result in counted_once(compared):
        # From the paired ratio, which is steadier than each side's own median.
        spent = {model: n * medians[result.key] for model, n in result.calls_by_model.items() if n}
        before.update(spent)
        after.update({model: us / (result.speedup or 1) for model, us in spent.items()})
    if not before:
        return None

    def flops(chosen: Sequence[Result]) -> int:
        return sum(result.count * (result.flops or 0) for result in chosen)

    compared = with_their_forwards(compared, own)
    return Total(
        overall=before.total() / after.total(),
        by_model={model: before[model] / after[model] for model in before},
        signatures=len(compared),
        share_of_calls=sum(r.count for r in compared) / sum(r.count for r in own),
        share_of_flops=flops(compared) / flops(own) if flops(own) else None,
    )


def total_us(own: Sequence[Result]) -> float:
    """The time of all the calls that one implementation was timed on."""
    return sum(result.count * (result.median_us or 0) for result in counted_once(own))


def regressions(results: Sequence[Result], beyond_percent: float = 0) -> list[Result]:
    """Those called `slower`, by more than this much. The worst come first.

    A forward pass is left out if all its calls were judged together with their backward passes.
    """
    judged = [result for result in results if result.speedup]
    slower = [
        result
        for result, counted in zip(judged, counted_once(judged), strict=True)
        if result.verdict == Verdict.SLOWER and (counted.count or not result.count)
    ]
    beyond = [r for r in slower if 1 / (r.speedup or 1) > 1 + beyond_percent / 100]
    return sorted(beyond, key=lambda result: result.speedup or 1)
