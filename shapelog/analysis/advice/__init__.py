"""What to change in one run. Each rule reads the run's sites and yields findings."""

from shapelog.analysis.advice import attention, host, products, traffic
from shapelog.analysis.advice.finding import Finding, Step

# A call that one of them has claimed is not counted again by a later one.
_RULES = (
    *(attention.slow_attention, products.without_tf32, products.misaligned),
    *(traffic.unfused_patterns, traffic.unfused_lines, traffic.copies),
    *(host.waits, host.launches),
)


def advise(step: Step) -> list[Finding]:
    """The greatest saving first."""
    least_us = step.least_saving_us
    findings = [finding for rule in _RULES for finding in rule(step)]
    kept = (found for found in findings if found.saving_us is None or found.saving_us > least_us)
    return sorted(kept, key=lambda found: -(found.saving_us or found.likely_us))
