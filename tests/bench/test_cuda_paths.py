"""The CUDA side of rebuild, verify and replay, on torch's CUDA code with launches that do nothing.

No value here means anything, so these tests look at devices, layouts and refusals.
"""

import math
from unittest import mock

import pytest
import torch
from helpers import only, recorded

from shapelog.collect.target import resolve_target, start_server
from shapelog.process.workers import Worker
from shapelog.process.workers.imports import user_imports
from shapelog.query.select import Selection, select
from shapelog.store.places import locate

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.process]
OPS = [
    *("mm", "addmm", "convolution", "convolution_backward", "native_layer_norm_backward"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
    *("_scaled_dot_product_efficient_attention_backward", "native_dropout", "_foreach_addcdiv_"),
    *("embedding", "max_pool2d_with_indices_backward", "_softmax_backward_data"),
]


@pytest.fixture(scope="module")
def on_cuda():
    server, _ = start_server(resolve_target("sim:a100"), [], {})
    with server, Worker(server) as worker:

        def call(function, *args):
            if worker.pid is None:
                worker.call(*user_imports([]))
                worker.call("shapelog.capture.simulator.host_code:make_launches_hollow")
            return worker.call(f"{function.__module__}:{function.__name__}", *args)

        yield call


@pytest.fixture(scope="module")
def smallest():
    selection = Selection(ops=",".join(OPS), suite="torchbench", input_dtype="bf16")
    calls = select(locate("reference"), selection).call_stats()
    by_size = sorted(calls, key=lambda call: -call.signature.footprint)
    return {call.signature.op.split(".")[1]: call for call in by_size}


def id_when_rebuilt(signature):
    from shapelog import ShapeLog
    from shapelog.rebuild.call import rebuild

    call = rebuild(signature, "cuda")
    with ShapeLog(values=False) as log:
        call.run()
    return only(log.logs, signature.op).id


@pytest.mark.parametrize("op", OPS)
def test_bundled_calls_are_rebuilt_on_cuda_and_verify(on_cuda, smallest, op):
    from shapelog.rebuild.verify.worker import check

    signature = smallest[op].signature
    assert on_cuda(check, signature, "cuda", math.inf, None) == ("ran", None)
    # An older torch keeps efficient attention's seed on the CPU, and rebuilding follows it.
    has_own_seed = "efficient" in op and torch.__version__ < "2.14"
    if not signature.any_floats and not has_own_seed:
        assert on_cuda(id_when_rebuilt, signature) == signature.id


def test_a_cpu_op_of_a_gpu_run_gets_a_cpu_generator(on_cuda):
    from dataclasses import replace

    from shapelog.rebuild.verify.worker import check

    logs = recorded(torch.randperm, 8, generator=torch.Generator())
    signature = replace(only(logs, "aten.randperm.generator"), host_side=True)
    assert on_cuda(check, signature, "cuda", math.inf, None) == ("ran", None)


def replayed(call, settings):
    from shapelog.bench.replay.impls import ATEN
    from shapelog.bench.replay.plan import Replay
    from shapelog.bench.replay.settings import Settings

    # The search for GPUs starts a process of its own, which has no stand-in.
    with mock.patch("shapelog.process.workers.gpus.visible_gpus", lambda: {"0": "simulated"}):
        replay = Replay([call], [ATEN, ATEN], Settings(device="cuda", in_process=True, **settings))
    return [(r.status, r.reason, r.median_us) for batch in replay.results() for r in batch]


def test_replay_runs_the_call_and_reports_no_time(on_cuda, smallest):
    baseline, candidate = on_cuda(replayed, smallest["mm"], {"check_only": True})
    # No kernel runs here, so the candidate's output stays unwritten, which must not pass.
    assert baseline == ("ok", None, None) and candidate[0] == "wrong"
    (status, reason, time), _ = on_cuda(replayed, smallest["mm"], {})
    assert (status, time) == ("skipped", None) and "simulated" in reason


def test_flash_attention_in_fp32_is_skipped(on_cuda, smallest):
    flash = smallest["_scaled_dot_product_flash_attention"]
    (status, reason, _), _ = on_cuda(replayed, flash, {"check_only": True, "dtype": "fp32"})
    assert status == "skipped" and "fp16" in reason


def solver_error():
    from shapelog._torch.error_wordings import is_cuda_library_error

    found = []
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(RuntimeError) as caught:
            torch.linalg.qr(torch.ones(4, 4, device="cuda", dtype=dtype))
        found.append(is_cuda_library_error(caught.value))
    return found


def test_a_librarys_error_is_told_from_torchs_own(on_cuda):
    assert on_cuda(solver_error) == [True, False]
