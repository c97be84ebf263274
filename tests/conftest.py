import gc
import json
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from shapelog import cli as command_line
from shapelog.capture.simulator import runtime

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch and transformers leave many objects, which each garbage collection would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    import torch  # not at the top, where xdist would wait for it before starting its workers

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulated_gpu") and (obstacle := runtime.obstacle()):
        pytest.skip(obstacle)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCHBENCH_DIR", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch.manual_seed(0)


@pytest.fixture
def lasting_compile_cache(tmp_path, monkeypatch):
    """The variable, as importing `torch._dynamo` leaves it."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    return tmp_path / "inductor"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json.loads(self.out)

    def refused(self, *words):
        """Asserts that it was bad usage, explained in one last line that has these words."""
        last = self.err.strip().splitlines()[-1]
        assert (self.status, self.out) == (2, ""), self
        assert last.startswith("error: ") and "Traceback" not in self.err, self
        assert all(word in last for word in words), last


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        return Outcome(command_line.run(list(map(str, arguments))), *capfd.readouterr())

    return run
