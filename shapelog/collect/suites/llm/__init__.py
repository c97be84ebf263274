"""Large generative models, built by transformers and diffusers from their published sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from shapelog.collect.suites.llm.configs import CONFIGS, DENOISERS
from shapelog.collect.suites.protocol import ModelStep, Request


@dataclass
class Llm:
    """The suite of large language models, at their published sizes."""

    name: str = "llm"

    def models(self) -> list[str]:
        return [*CONFIGS, *DENOISERS]

    def other_models(self) -> list[str]:
        return []

    def takes_seq_len(self, model: str) -> bool:
        return True

    def libraries(self, models: Sequence[str]) -> list[str]:
        kinds = {CONFIGS[m]["model_type"].removesuffix("_text") for m in models if m in CONFIGS}
        return [
            "transformers.models.auto.modeling_auto",
            *(f"transformers.models.{kind}.modeling_{kind}" for kind in sorted(kinds)),
            "shapelog.collect.suites.llm.build",
        ]

    def check(self, request: Request) -> None:
        from shapelog.collect.suites.llm import adapt, build

        if request.model in CONFIGS:
            adapt.check(build.load_config(request), request)

    def bf16_obstacle(self, request: Request) -> str | None:
        return None

    def build(self, request: Request, device: str) -> ModelStep:
        from shapelog.collect.suites.builtin import diffusion
        from shapelog.collect.suites.llm import build

        if request.model in DENOISERS:
            workload = diffusion.build(DENOISERS[request.model], request, device)
            workload.caveats.add("config")
            return workload
        return build.build(request, device)

    def adjustable_batch_size(self, request: Request) -> int | None:
        return 1
