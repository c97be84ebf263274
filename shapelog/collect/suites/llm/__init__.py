"""Large language models, built by transformers from their published sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from shapelog.collect.suites.llm.configs import CONFIGS
from shapelog.collect.suites.protocol import ModelStep, Request


@dataclass
class Llm:
    """The suite of large language models, at their published sizes."""

    name: str = "llm"

    def models(self) -> list[str]:
        return list(CONFIGS)

    def other_models(self) -> list[str]:
        return []

    def takes_seq_len(self, model: str) -> bool:
        return True

    def libraries(self, models: Sequence[str]) -> list[str]:
        kinds = {CONFIGS[model]["model_type"].removesuffix("_text") for model in models}
        return [
            "transformers.models.auto.modeling_auto",
            *(f"transformers.models.{kind}.modeling_{kind}" for kind in sorted(kinds)),
            "shapelog.collect.suites.llm.build",
        ]

    def check(self, request: Request) -> None:
        from shapelog.collect.suites.llm import build, parallel

        parallel.check_sizes(build.load_config(request), request)

    def bf16_obstacle(self, request: Request) -> str | None:
        return None

    def build(self, request: Request, device: str) -> ModelStep:
        from shapelog.collect.suites.llm import build

        return build.build(request, device)

    def adjustable_batch_size(self, request: Request) -> int | None:
        return 1
