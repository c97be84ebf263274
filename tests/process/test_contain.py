"""A simulated run changes none of the user's files, however it writes."""

import functools
import hashlib
import http.server
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pandas as pd
import pytest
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
import os, shutil, sys, tempfile, numpy, torch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from safetensors.torch import load_file, save_file

device = "cuda" if torch.cuda.is_available() else "cpu"
for name, code in {ways!r}.items():
    path = Path(sys.argv[1], name, "model.pt")
    exec(code)
    print("did", name)
print("tmp", tempfile.gettempdir(), os.environ["TMPDIR"])
Path(sys.argv[2], "new").write_text("noise")
Path(os.devnull).write_text("x")
loader = torch.utils.data.DataLoader(range(4), batch_size=4, num_workers=1)
assert next(iter(loader)).tolist() == [0, 1, 2, 3]
"""
WITHOUT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def output_folder(notes):
    return Path(re.search(r"simulated data to (.+)", notes)[1])


@pytest.fixture(scope="module", params=["as we are", "without root"])
def written(request, tmp_path_factory):
    folder, temporary = tmp_path_factory.mktemp("a, b: é"), tmp_path_factory.mktemp("tmp")
    saved = tmp_path_factory.mktemp("checkpoints")
    for name in WAYS:
        (saved / name).mkdir()
        (saved / name / "model.pt").write_bytes(REAL)
    (folder / "train.py").write_text(WRITER.format(ways=WAYS))
    command = [*SHAPELOG, "record", "--device", SIMULATED, "--", "train.py", saved, temporary]
    done = subprocess.run(
        [*WITHOUT_ROOT, *command] if request.param == "without root" else command,
        cwd=folder,
        env={**os.environ, "TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
    )
    return done, folder, saved, temporary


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


OVERWRITE = "import torch; torch.save(torch.ones(2), 'model.pt')"


@process
def test_without_namespaces_it_refuses_unless_writes_are_allowed():
    Path("train.py").write_text(OVERWRITE)
    Path("model.pt").write_bytes(REAL)
    # As in a default Docker container: no privilege, and no user namespace to be had.
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"'
    record = ["unshare", "-Ur", "sh", "-c", forbid, "-", *SHAPELOG, "record", "--device", "sim:cpu"]
    done = subprocess.run([*record, "train.py"], capture_output=True, text=True)
    assert done.returncode == 2 and Path("model.pt").read_bytes() == REAL
    assert re.fullmatch(r"error: .*--device cpu.*--allow-writes.*", done.stderr.splitlines()[-1])
    subprocess.run([*record, "--allow-writes", "train.py"], check=True)
    assert Path("model.pt").read_bytes() != REAL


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
with Server("shapelog.process.workers.imports:preload", "torch.hub", "shapelog.process.contain.view") as server:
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


@process
def test_downloads_reach_the_cache_and_checkpoints_do_not(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("served").mkdir()
    Path("served/net.pth").write_bytes(REAL)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("train.py").write_text(
            "import os, torch\nos.makedirs('cache/hub')\n"
            f"torch.hub.download_url_to_file('http://127.0.0.1:{server.server_port}/net.pth', "
            "'cache/hub/net.pth')\ntorch.save(torch.ones(2), 'cache/hub/mine.pth')"
        )
        found = cli("record", "--device", "sim:cpu", "train.py")
        server.shutdown()
    assert files_in(Path("cache")) == {Path("cache/hub/net.pth"): REAL}, found.err
    shutil.rmtree(output_folder(found.err))


def test_only_intact_files_count_as_the_hubs(tmp_path):
    repository, layer = tmp_path / "anywhere/models--a--b", tmp_path / "layer"
    large, small = hashlib.sha256(REAL).hexdigest(), hashlib.sha1(b"blob 2\0{}").hexdigest()
    overwritten = hashlib.sha256(b"other weights").hexdigest()
    contents = {
        f"blobs/{large}": REAL,
        f"blobs/{small}": b"{}",
        f"blobs/{overwritten}": b"noise",
        "refs/main": b"1",
        "snapshots/1/saved.safetensors": b"noise",
        "snapshots/1/good.bin": f"../../blobs/{large}",
        "snapshots/1/bad.bin": f"../../blobs/{overwritten}",
    }
    for name, content in contents.items():
        (layer / name).parent.mkdir(parents=True, exist_ok=True)
        write = Path.symlink_to if isinstance(content, str) else Path.write_bytes
        write(layer / name, content)
    found = find_downloads({repository / name: layer / name for name in contents}, tmp_path)
    kept = [f"blobs/{large}", f"blobs/{small}", "refs/main", "snapshots/1/good.bin"]
    assert found == {repository / name for name in kept}
