"""How well count × replay time predicts the time inside a model, in fp32 on this CPU.

    python -m scripts.bench.prediction

Exits with 1 if convolutions and matrix products are more than 20% off in any run.
"""

import json
import sys
import tempfile
from pathlib import Path

from scripts.common import shapelog
from shapelog.core.ops import family_of

SMALL_BERT = {
    **{"model_type": "bert", "architectures": ["BertForMaskedLM"], "num_hidden_layers": 4},
    **{"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048},
}


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SMALL_BERT))
        models = {"resnet18": ["resnet18"], "small BERT": [f"hf:{folder}", "--seq-len", 128]}
        for name, model in models.items():
            for mode in ("train", "eval"):
                flags = "--suite", "builtin", "--device", "cpu", "--batch-size", 4, "--replay"
                rows = shapelog("profile", *model, "--mode", mode, *flags)
                heavy = [row for row in rows if family_of(row["op"]) in ("gemm", "conv")]
                predicted = sum(row["replay_us"] or 0 for row in heavy) / 1e3
                measured = sum(row["mean_us"] for row in heavy) / 1e3
                ratios.append(predicted / measured)
                print(
                    f"{name} {mode}: {predicted:.0f} ms predicted, "
                    f"{measured:.0f} ms in the model, {ratios[-1]:.2f}"
                )
    return int(any(abs(ratio - 1) > 0.2 for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
