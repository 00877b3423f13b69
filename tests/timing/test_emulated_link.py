"""The emulated link delays a step by what is left to send, and never holds up the backward pass."""

import uuid
from types import SimpleNamespace

import pytest
import torch

from scalelab import workload
from scalelab.links.link import over_tcp
from scalelab.strategies.job import Worker
from scalelab.timing import emulated_link, remote, runner
from scalelab.timing.setting import Setting
from tests.helpers import CPU

MBIT_S = 100
BYTES_PER_S = 1 / over_tcp(MBIT_S).all_reduce_s(1)


@pytest.mark.parametrize(
    ("ready_s", "left_s"), [([0], 2), ([0, 0, 0], 6), ([0, 1, 2], 4), ([0, 5, 10], 2), ([0, 9, 10], 3)]
)
def test_only_what_the_backward_pass_does_not_hide_is_waited_for(monkeypatch, ready_s, left_s):
    now, slept = [0.0], []
    monkeypatch.setattr("scalelab.timing.clock.time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(emulated_link, "time", SimpleNamespace(sleep=slept.append))
    send = emulated_link.emulated_link(Worker(torch.device("cpu")), MBIT_S)
    for step in range(2):
        for number, at in enumerate(ready_s, 1):
            assert len(slept) == step
            now[0] = 100 * step + at
            send(2 * BYTES_PER_S, number == len(ready_s))
    assert slept == pytest.approx([left_s] * 2)


@pytest.mark.parametrize("kind", ["cores", pytest.param("gpus", marks=pytest.mark.gpu(n=2))])
@pytest.mark.parametrize(("options", "share"), [({}, 2), ({"half": True}, 1), ({"no_sync": True}, 1)])
def test_ddp_hands_over_each_bucket_and_marks_the_last_of_a_pass(pool, kind, options, share):
    def buckets():
        setting, sent, real = remote._settings[0], [], runner.emulated_link

        def noting(*args):
            send = real(*args)
            return lambda *bucket: (sent.append(bucket), send(*bucket))

        runner.emulated_link = noting
        built = runner.Runner(setting, remote._rank(), remote._group(setting))
        runner.emulated_link = real
        built.run(2)
        sent.clear()
        built.run(1)
        return sent, sum(weight.nbytes for weight in built.job.weights[0])

    given = {"kind": kind, "link_mbit_s": 1000, "emulate_link": True, "micro_batches": 2, "bucket_mb": 0.01}
    setting = Setting("x", workload("deep-mlp"), workers=2, **given, **options)
    ranks = {"processes": 2, "timeout_s": 200}
    pool.call(remote.install, {0: setting.on(CPU)}, 2, str(pool.folder / uuid.uuid4().hex), **ranks)
    sent, gradient_bytes = pool.call(buckets, **ranks)[0]
    pool.call(remote.release, **ranks)
    assert sum(size for size, _ in sent) == share * gradient_bytes
    assert len(sent) > 4 and sent[-1][1] and sum(last for _, last in sent) == (1 if "no_sync" in options else 2)
