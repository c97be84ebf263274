"""The releases of transformers that have what the served models need."""

import transformers

from shapelog._util.errors import ShapeLogError


def has_transformers_5() -> bool:
    """5.0 and 5.1 lack the grouped product of expert layers."""
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 2)


def require_transformers_5(feature: str) -> None:
    if not has_transformers_5():
        raise ShapeLogError(
            f"{feature} needs transformers 5.2, but {transformers.__version__} is installed; "
            "use an environment with `pip install 'transformers>=5.2'`"
        )
