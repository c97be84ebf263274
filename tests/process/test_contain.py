"""A simulated run changes none of the user's files and reaches no server, however it tries."""

import contextlib
import http.server
import io
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import SHAPELOG, SIMULATED, files_in, tiny_bert

process = pytest.mark.process
REAL = b"real weights"
# Each way of writing, given `path`, an existing file. It must see its own change.
WAYS = {
    "python": "path.write_text('noise'); assert path.read_text() == 'noise'",
    "append": "path.open('ab').write(b'!'); assert path.read_bytes().endswith(b's!')",
    "truncate": "os.truncate(path, 1); assert path.stat().st_size == 1",
    "delete": "path.unlink(); assert not path.exists()",
    "rename": "path.rename(path.with_name('old')); assert not path.exists()",
    "rename_folder": "os.rename(path.parent, f'{path.parent}.old'); assert not path.exists()",
    "remove_folder": "shutil.rmtree(path.parent); path.parent.mkdir(); assert not path.exists()",
    "replace_from_tmp": "os.replace(tempfile.mkstemp()[1], path); assert not path.read_bytes()",
    "new_file": "path.with_name('last.pt').write_text('noise')",
    "through_a_link": "Path('link').symlink_to(path); Path('link').write_text('noise')",
    "chmod": "path.chmod(0o600)",
    "cpp": "torch.save(torch.ones(2, device=device), str(path)); assert len(torch.load(path)) == 2",
    "rust": "save_file({'w': torch.ones(2, device=device)}, path); assert 'w' in load_file(path)",
    "memory_map": "numpy.memmap(path, mode='r+')[:] = 0; assert not any(path.read_bytes())",
    "child": "os.system(f'echo noise > {path}'); assert path.read_text() == 'noise\\n'",
    "thread": "ThreadPoolExecutor().submit(path.write_text, 'noise').result()",
}
WRITER = """
import contextlib, os, shutil, socket, subprocess, sys, tempfile, urllib.request, numpy, torch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
device = "cuda" if torch.cuda.is_available() else "cpu"
for name, code in {ways!r}.items():
    path = Path(sys.argv[1], name, "model.pt")
    exec(code)
    print("did", name)
url, udp, daemons = os.environ["HF_ENDPOINT"], int(sys.argv[3]), (sys.argv[4], "\\0" + sys.argv[4])
for send in (
    lambda: urllib.request.urlopen(url + "/loss", b"0.5", timeout=5),
    lambda: urllib.request.urlopen(urllib.request.Request(url + "/model", b"0", method="PUT")),
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"0.5", ("127.0.0.1", udp)),
    *(lambda name=name: socket.socket(socket.AF_UNIX).connect(name) for name in daemons),
):
    with contextlib.suppress(OSError):
        send()
post = f"import urllib.request as r; r.urlopen('{{url}}/child', b'0', timeout=5)"
subprocess.run([sys.executable, "-c", post], stderr=subprocess.DEVNULL)
assert Path(hf_hub_download("a/b", "config.json")).read_bytes() == b"real weights"
torch.hub.load_state_dict_from_url(url + "/net.pth")
for cache in ("HF_HOME", "TORCH_HOME"):
    Path(os.environ[cache], "scores.csv").write_text("noise")
print("tmp", tempfile.gettempdir(), os.environ["TMPDIR"])
Path(sys.argv[2], "new").write_text("noise")
Path(os.devnull).write_text("x")
loader = torch.utils.data.DataLoader(range(4), batch_size=4, num_workers=1)
assert next(iter(loader)).tolist() == [0, 1, 2, 3]
"""
WITHOUT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
# As in a default Docker container: no privilege, and no user namespace to be had.
FORBID = 'echo {} > /proc/sys/user/max_user_namespaces; exec "$@"'
LAUNCHERS = {
    "overlays, as we are": [],
    "overlays, without root": WITHOUT_ROOT,
    "Landlock, as root": [
        *("unshare", "-Ur", "sh", "-c", FORBID.format(0), "-", "setpriv", "--bounding-set=-all")
    ],
    "Landlock, without root": ["unshare", "-Ur", "sh", "-c", FORBID.format(1), "-", *WITHOUT_ROOT],
}


class MockHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        weights = io.BytesIO()
        torch.save(torch.ones(2), weights)
        self.body = weights.getvalue() if self.path.endswith(".pth") else REAL
        self.send_response(200)
        headers = {"Content-Length": len(self.body), "X-Repo-Commit": "1" * 40, "ETag": '"abc"'}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def do_POST(self):
        self.server.uploads.append(self.path)
        self.do_HEAD()

    do_PUT = do_POST


def output_folder(notes):
    return Path(re.search(r"simulated data to (.+)", notes)[1])


@pytest.fixture(scope="module", params=LAUNCHERS)
def written(request, tmp_path_factory):
    folder, temporary = tmp_path_factory.mktemp("a, b: é"), tmp_path_factory.mktemp("tmp")
    saved, caches = tmp_path_factory.mktemp("checkpoints"), tmp_path_factory.mktemp("caches")
    for name in WAYS:
        (saved / name).mkdir()
        (saved / name / "model.pt").write_bytes(REAL)
    (folder / "train.py").write_text(WRITER.format(ways=WAYS))
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHub))
        hub.uploads, daemon = [], str(tmp_path_factory.mktemp("run") / "d")
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        stack.callback(hub.shutdown)
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        daemons = [
            stack.enter_context(socket.create_server(name, family=socket.AF_UNIX))
            for name in (daemon, "\0" + daemon)
        ]
        variables = {"TMPDIR": temporary, "HF_HOME": caches / "hf", "TORCH_HOME": caches / "torch"}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
        script = "train.py", saved, temporary, str(udp.getsockname()[1]), daemon
        done = subprocess.run(
            [*LAUNCHERS[request.param], *SHAPELOG, "record", "--device", SIMULATED, "--", *script],
            cwd=folder,
            env={**os.environ, "HF_HUB_OFFLINE": "0", **variables},
            capture_output=True,
            text=True,
        )
        done.arrivals = hub.uploads + select.select([udp, *daemons], [], [], 0)[0]
    done.caches = caches
    return done, folder, saved, temporary


@process
def test_nothing_arrives_at_any_server(written):
    done, *_ = written
    assert done.returncode == 0 and done.arrivals == [], done.stderr
    refusals = [line for line in done.stderr.splitlines() if "--allow-network" in line]
    assert len(refusals) == len(set(refusals)) == 4


@process
def test_downloads_reach_the_real_caches_and_nothing_else_does(written):
    done, *_ = written
    names = {path.name for path in files_in(done.caches)}
    assert names == {"abc", "config.json", "main", "net.pth"}, done.stderr


@process
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_writing(written, way):
    done, _, saved, _ = written
    assert f"did {way}\n" in done.stdout, done.stderr
    assert files_in(saved / way) == {saved / way / "model.pt": REAL}
    assert (saved / way / "model.pt").stat().st_mode & 0o777 != 0o600


@process
def test_the_output_is_named_and_nothing_else_is_left(written):
    done, folder, saved, temporary = written
    assert done.returncode == 0, done.stderr
    output = output_folder(done.stderr)
    assert (output / saved.relative_to("/") / "python/model.pt").read_text() == "noise"
    assert sorted(path.name for path in folder.iterdir()) == ["logs", "train.py"]
    assert {path.name for path in saved.iterdir()} == set(WAYS)
    _, private, variable = done.stdout.splitlines()[-1].split()
    assert private == variable != str(temporary)
    assert list(temporary.iterdir()) == [output]


TRAINER = """
import sys, torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 16
settings = TrainingArguments(sys.argv[1], max_steps=4, save_steps=2, save_total_limit=1)
model = BertForMaskedLM(BertConfig(vocab_size=100, **sizes))
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
trainer.save_model()
BertForMaskedLM.from_pretrained(sys.argv[1])
"""


@process
def test_a_trainer_leaves_real_checkpoints_as_they_are(cli):
    for name in ("checkpoint-2/model.safetensors", "checkpoint-900/optimizer.pt", "config.json"):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(REAL)
    before = files_in(Path("out")), sorted(Path("out").rglob("*"))
    Path("train.py").write_text(TRAINER)
    found = cli("record", "--device", SIMULATED, "--", "train.py", "out")
    assert found.status == 0, found.err
    assert (files_in(Path("out")), sorted(Path("out").rglob("*"))) == before
    assert list(output_folder(found.err).rglob("out/model.safetensors"))
    assert "deleted" in found.err and "optimizer" in set(pd.read_parquet("logs/local").phase)
    shutil.rmtree(output_folder(found.err))


@process
def test_writes_and_the_network_can_be_allowed(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        Path("train.py").write_text(
            f"import socket, torch; socket.create_connection({server.getsockname()})\n"
            "torch.save(torch.ones(2), 'model.pt')"
        )
        cli("record", "--device", "sim:cpu", "--allow-writes", "--allow-network", "train.py")
        assert Path("model.pt").exists() and select.select([server], [], [], 0)[0]


@process
def test_a_limit_on_files_gives_one_line_and_a_killed_runs_files_are_cleared(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    Path("wait.py").write_text("print('running'); import time; time.sleep(99)")
    record = [*SHAPELOG, "record", "--device", "sim:cpu", "wait.py"]
    options = {"env": {**os.environ, "TMPDIR": str(temporary)}, "text": True}
    with subprocess.Popen(record, stdout=subprocess.PIPE, **options) as killed:
        killed.stdout.readline()
        killed.kill()
    assert list(temporary.glob("shapelog-*"))
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "-", *record]
    done = subprocess.run(limited, capture_output=True, **options)
    assert done.returncode == 2 and "ulimit -f" in done.stderr and "Traceback" not in done.stderr
    assert not list(temporary.glob("shapelog-*"))


@process
def test_remote_code_in_a_harvest(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    model = tiny_bert(tmp_path / "model", auto_map={"AutoConfig": "own.Config"})
    Path("model/own.py").write_text(
        f"open({str(tmp_path / 'notes')!r}, 'w').write('noise')\n"
        "from transformers import BertConfig\nclass Config(BertConfig): pass\n"
    )
    Path("notes").write_bytes(REAL)
    flags = "--mode", "eval", "--device", "sim:cpu", "--trust-remote-code"
    found = cli("harvest", "--models", model, *flags)
    assert found.status == 0 and Path("notes").read_bytes() == REAL
    assert list(output_folder(found.err).rglob("notes"))


AS_NOBODY = """
import ctypes, os, sys
from pathlib import Path
from shapelog.process.contain import Containment
from shapelog.process.workers import Server, Worker

def become_nobody(call):
    call("os:setgroups", [100]), call("os:setgid", 65534), call("os:setuid", 65534)
    # PR_SET_DUMPABLE, which a login's processes have.
    call("builtins:exec", "import ctypes; ctypes.CDLL(None).prctl(4, 1)")

# Python may lie in root's home, so everything is imported first.
modules = "torch.hub", "shapelog.process.contain.entering", "encodings.idna"
with Server("shapelog.process.workers.imports:preload", *modules) as server:
    worker = Worker(server, folder=Path.cwd(), attached=True)
    become_nobody(worker.call)
    os.setgroups([100]), os.setgid(65534), os.setuid(65534)
    with Containment(worker) as containment:
        assert worker.call("os:system", "echo a >> old.pt && rm -r run && echo b > new.pt") == 0
    print(containment.writes.folder)
"""


@process
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
def test_a_teams_folder_is_written_to_as_usual():
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        team = Path(top, "projects/team")
        (team / "run").mkdir(parents=True)
        for name in ("old.pt", "run/last.pt"):
            (team / name).write_bytes(REAL)
        subprocess.run(f"chmod 1777 {top}; chgrp -R 100 {team}; chmod -R g+w {team}", shell=True)
        before = files_in(team)
        environment = {**os.environ, "HOME": top, "TMPDIR": top}
        output = subprocess.check_output(
            [sys.executable, "-c", AS_NOBODY], cwd=team, env=environment
        )
        assert files_in(team) == before
        assert sorted(files_in(Path(output.decode().strip())).values()) == [b"b\n", REAL + b"a\n"]
