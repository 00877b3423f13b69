"""Inside a worker process: builds a setting into a model, a step and its batches, and runs blocks of steps."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from scalelab.errors import BadInput
from scalelab.results.format import Sample
from scalelab.strategies.job import Job, Placed, Worker, for_training, trainable
from scalelab.timing.devices import worker_at
from scalelab.timing.network import limit_link
from scalelab.timing.processes import NO_MEMORY
from scalelab.timing.setting import Setting
from scalelab.timing.timed_loop import Timer
from scalelab.workloads.batches import Batch, Fetcher, map_tensors, shuffled
from scalelab.workloads.faults import blame
from scalelab.workloads.keywords import default_loss

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, foreach=True)
FREE_MBIT_S = 10_000
PREFETCH = 2  # batches per loader worker, as by default
REPLAYED = 2  # more than one, so that a step never finds its input in the cache from the step before


def index_batches(size: int, setting: Setting, rank: int, seed: int) -> Iterator[Tensor]:
    """This process's shard of each global batch. A seed gives the same global batches at any worker count."""
    for indices in shuffled(size, setting.global_batch, seed):
        yield indices.tensor_split(setting.workers if setting.processes else 1)[rank].clone()


def _from_devices(fetcher: Fetcher, workers: list[Worker]) -> Callable[[Tensor], Batch]:
    """Every device holds the data, or each step would copy shards between GPUs, and blame the strategy for it."""
    by_device = {worker.device: worker for worker in reversed(workers)}
    held = {at: Fetcher(TensorDataset(*on.take(fetcher.data.tensors)), fetcher.collate) for at, on in by_device.items()}

    def fetch(indices: Tensor) -> Batch:
        batch = Placed(held[workers[0].device][indices])
        parts = indices.tensor_split(len(workers))
        batch.shards = [held[worker.device][part] for worker, part in zip(workers, parts, strict=True)]
        return batch

    return fetch if len(held) > 1 else held[workers[0].device].__getitem__


def batches(setting: Setting, workers: list[Worker], rank: int, seed: int) -> Iterator[Batch]:
    data = setting.workload.data()
    if data is None:
        return itertools.repeat((None, None))
    fetcher = Fetcher(data, setting.workload.collate)
    indices = index_batches(len(data), setting, rank, seed)
    on_device = setting.data_on_device and type(data) is TensorDataset
    fetch = _from_devices(fetcher, workers) if on_device else fetcher.__getitem__
    if setting.loader_workers is None:
        replayed = [fetch(next(indices)) for _ in range(REPLAYED)]
        if setting.on_gpu and not setting.data_on_device:
            replayed = map_tensors(Tensor.pin_memory, replayed)
        return itertools.cycle(replayed)
    if setting.loader_workers == 0:
        return map(fetch, indices)
    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=indices,
        num_workers=setting.loader_workers,
        prefetch_factor=PREFETCH,
        pin_memory=setting.on_gpu,
        multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
    )
    return iter(loader)


@contextmanager
def explained(setting: Setting) -> Iterator[None]:
    """A failure that the workload also meets in a plain step is the workload's, and gets one line."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, BadInput | MemoryError) and not NO_MEMORY.search(str(error)):
            # After a failed assertion on a GPU, every call there fails.
            device = torch.device("cpu") if "CUDA" in str(error) else worker_at(setting.kind, 0).device
            blame(setting.workload, max(2, setting.global_batch // setting.workers), device)
        raise


class Runner:
    def __init__(self, setting: Setting, rank: int = 0, group: Any = None, seed: int = 0, first: int = 0) -> None:
        """`first` is the first worker to use, where that is not the first of its kind."""
        self.setting = setting
        own = [rank] if setting.processes else range(first, first + setting.workers)
        # Processes that share a GPU each have a context of their own, and use its default stream.
        shares_gpu = setting.processes and setting.kind == "shared-gpu"
        workers = [worker_at(setting.kind, 0 if shares_gpu else index) for index in own]
        self.timer = Timer(workers, setting.phases)
        self._claim_resources()
        torch.manual_seed(seed)
        with workers[0].active():
            model = for_training(setting.workload.model().to(workers[0].device))
            weights = trainable(model)
            optimizer = (setting.workload.optimizer or SGD)(weights) if weights else None
            for settings in optimizer.param_groups if optimizer and setting.lr else []:
                settings["lr"] = setting.lr
            loss = setting.workload.loss or default_loss
            self.job = Job(model, loss, optimizer, workers, ExitStack(), self.timer.mark, group)
            self._free_link(True)  # DDP starts by sending every weight, frozen ones too, which can take minutes
            self.step = setting.strategy(self.job, **setting.options)
            self._free_link(False)
            self.batches = batches(setting, workers, rank, seed)
        self.neighbour = None
        if setting.neighbour_batch:
            self.neighbour = Runner(setting.replace(global_batch=setting.neighbour_batch, neighbour_batch=0), first=1)

    def _claim_resources(self) -> None:
        """Other settings share this process, and may have left these otherwise."""
        torch.set_num_threads(self.setting.threads)
        if self.setting.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True

    def _free_link(self, is_free: bool) -> None:
        if self.setting.fabric:
            self.job.group.is_free = is_free
        elif self.setting.link_mbit_s:
            limit_link(FREE_MBIT_S if is_free else self.setting.link_mbit_s)

    def run(self, steps: int) -> Sample:
        with self.job.workers[0].active():
            return self.timer.time(self.step, self.batches, steps)

    def block(self, steps: int, settle: int) -> tuple[Sample, float]:
        """Time `steps` steps after `settle` untimed ones. Also returns the time of day when timing began."""
        self._claim_resources()
        self._free_link(False)
        loaders = self.setting.loader_workers or 0
        with self._busy_neighbour():
            # The loader filled its queue while other settings ran. Timed, those batches would look free.
            for _ in range(loaders * PREFETCH):
                next(self.batches)
            if settle + loaders:
                self.run(settle + loaders)
            if self.job.group is not None:
                device = self.job.workers[0].device if self.setting.backend == "nccl" else "cpu"
                dist.all_reduce(torch.zeros(1, device=device), group=self.job.group)  # all ranks start together
            loaders_before_s = _children_cpu_s() if loaders else 0
            started = time.time()
            sample = self.run(steps)
        if loaders:
            sample.cpu_cores = (sample.cpu_cores or 0) + (_children_cpu_s() - loaders_before_s) / sample.elapsed_s
            _wait_until_children_sleep()
        if self.setting.trace and not self.setting.on_gpu:
            sample.trace = self.timer.busy_trace()
        return sample, started

    @contextmanager
    def _busy_neighbour(self) -> Iterator[None]:
        if self.neighbour is None:
            yield
            return
        neighbour = self.neighbour
        done = threading.Event()

        def keep_busy() -> None:
            while not done.is_set():
                neighbour.run(1)

        with ThreadPoolExecutor(1) as executor:
            busy = executor.submit(keep_busy)
            try:
                yield
            finally:
                done.set()
                busy.result()

    def close(self) -> None:
        self.job.cleanup.close()
        del self.batches  # ends the loader workers
        if self.neighbour:
            self.neighbour.close()


def _children_cpu_s() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def _wait_until_children_sleep(limit_s: float = 10) -> None:
    """Loader workers go on until their queues are full, and would take cores from the next setting."""
    children = psutil.Process().children()
    deadline = time.monotonic() + limit_s
    quiet = 0
    with suppress(psutil.Error):
        while quiet < 3 and time.monotonic() < deadline:
            quiet = 0 if any(child.status() == psutil.STATUS_RUNNING for child in children) else quiet + 1
            time.sleep(0.003)
