import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

from shapelog import ShapeLog
from shapelog.capture.simulator import runtime
from shapelog.rebuild.call import rebuild

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SHAPELOG = [sys.executable, "-m", "shapelog"]
SIMULATED = "sim:cpu" if runtime.obstacle() else "sim"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shapelog_json(*arguments, **options):
    """For fixtures that outlive one test."""
    done = subprocess.run(
        [*SHAPELOG, *map(str, arguments), "--json"], capture_output=True, text=True, **options
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def start_shapelog(*arguments):
    """As a terminal would: a background job's children are born ignoring Ctrl-C."""
    return subprocess.Popen(
        [*SHAPELOG, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def recorded(function, *args, **kwargs):
    with ShapeLog() as log:
        function(*args, **kwargs)
    return log.logs


def only(logs, op):
    [signature] = logs[op]
    return signature


def saved(path, function):
    with ShapeLog(path):
        function()
    return path


def products(path, *shapes, dtype=torch.float32):
    """A log with an `mm` for each (m, k, n, calls)."""
    pairs = [
        (torch.ones(m, k, dtype=dtype), torch.ones(k, n, dtype=dtype), c) for m, k, n, c in shapes
    ]
    return saved(path, lambda: [a @ b for a, b, calls in pairs for _ in range(calls)])


def recorded_again(signature):
    """The signatures that its rebuilt call gives, in the phase that it came from."""
    call = rebuild(signature)

    class Once(torch.optim.Optimizer):
        def step(self):
            call.run()

    run = Once([torch.zeros(1)], {}).step if signature.any_floats else call.run
    return list(recorded(run).get(signature.op, ()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8, 2, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def train_step(kind):
    """One step of a small model, as a function."""
    if kind == "cnn":
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout()
        model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5)), torch.randn(4, 3, 8, 8)
    elif kind == "transformer":
        block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        model = nn.Sequential(nn.Embedding(50, 16), block, nn.Flatten(), nn.Linear(96, 5))
        x = torch.randint(50, (4, 6))
    else:
        model, x = Recurrent(), torch.randn(4, 6, 8)
    optimizer, labels = torch.optim.Adam(model.parameters()), torch.tensor([0, 4, 2, 1])

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def tiny_bert(folder, **fields):
    """The name of an `hf:` model that is small enough to run for real."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "vocab_size": 100}
    return hf_model(folder, **config | sizes | {"intermediate_size": 64} | fields)


def hf_model(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return f"hf:{folder}"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_running(pid):
    try:
        os.kill(pid, 0)
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
