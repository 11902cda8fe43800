"""Runs a recipe's real training step as one rank of many, on torch's fake process group and on fake tensors.

A fake tensor has a shape and no data, so a model of any size fits. The Python is that of a run on GPUs, down to each
kernel's launch, which does nothing. Only what depends on data is stood in for: every rank has as many tokens as this
one, routers spread them evenly, this rank's experts get `imbalance` times their share, and a scalar reads as 1.
"""

import random
import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from temper import kernels
from temper.episode import Episode, Segment, Status
from temper.kernels import backend, gpu
from temper.kernels.cpu import runtime
from temper.models.checkpoint import Checkpoint
from temper.models.decoder import LanguageModel
from temper.parallel.mesh import Mesh
from temper.parallel.ranks import Ranks
from temper.run.build.models import open_model
from temper.run.build.trainers import open_trainer
from temper.train.store import StoreBudgets, TieredStore

aten = torch.ops.aten
_LARGEST_REAL = 1 << 24


@dataclass
class Trace:
    peak: int
    """The most bytes that the rank's tensors took at once."""
    at_peak: Counter
    """Those bytes, by the function that allocated them."""
    sent: Counter
    """The bytes that the rank sent to others, by collective."""


class Tracer(TorchDispatchMode):
    """Makes the model's tensors fake, and counts the bytes of all that are alive. Indices and rewards stay real."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.trace, self._storages, self._live = Trace(0, Counter(), Counter()), {}, Counter()
        self._bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # It comes back as an op on the local tensor.
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if active_fake_mode():  # DTensor is working out a shape.
            return op(*args, **kwargs)
        writes_in_place = (
            op.namespace == "aten" and op._schema.name.endswith("_") and torch.Tag.inplace_view not in op.tags
        )
        if writes_in_place and FakeTensor in types:
            return args[0] if op._schema.returns else None
        if op.namespace == "c10d":
            self._count_sent(op, args)
        out = self._run(op, args, kwargs, FakeTensor in types)
        if not op.is_view:
            for tensor in tree_leaves(out):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    self.count(tensor.untyped_storage(), is_new=True)
        return out

    def _run(self, op, args, kwargs, is_fake):
        if op is aten.bincount.default:
            rows, bins = len(args[0]), args[2]
            return rows // bins + (torch.arange(bins) < rows % bins)
        if is_fake and op is aten._local_scalar_dense.default:
            return True if args[0].dtype is torch.bool else 1.0
        if op.is_view and isinstance(args[0], FakeTensor):  # Most ops are views, and this way is several times faster.
            with in_kernel_invocation_manager(self.fake):
                views = op(*args, **kwargs)
            return tree_map(lambda view: FakeTensor(self.fake, view, kernels.CPU), views)
        is_large = op is aten.zeros.default and torch.Size(args[0]).numel() > _LARGEST_REAL
        is_empty = op is aten.empty.memory_format or (op is aten.empty_like.default and args[0].is_meta)
        if is_fake or is_large or op is aten.sort.stable or (is_empty and kwargs.get("device") == kernels.CPU):
            with self.fake:
                return op(*args, **kwargs)
        return op(*args, **kwargs)

    def count(self, storage, *, is_new):
        key = id(storage)
        if key not in self._storages:
            if not is_new:
                return
            self._storages[key] = _allocator(), 0
            weakref.finalize(storage, self._forget, key)
        self._set_size(key, storage.nbytes())
        if self._bytes > self.trace.peak:
            self.trace.peak, self.trace.at_peak = self._bytes, +self._live

    def _set_size(self, key, size):
        name, before = self._storages[key]
        self._storages[key] = name, size
        self._live[name] += size - before
        self._bytes += size - before

    def _forget(self, key):
        self._set_size(key, 0)
        del self._storages[key]

    def _count_sent(self, op, args):
        """As a ring sends them. An all-to-all's own part stays at home."""
        name = op._schema.name.removeprefix("c10d::").strip("_").removesuffix("_base")
        ranks = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))).size()
        out, *given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        whole = out.nbytes if name == "allgather" else 2 * out.nbytes if name == "allreduce" else given[0].nbytes
        self.trace.sent[name] += whole * (ranks - 1) // ranks


def _allocator():
    """The innermost function of Temper or FSDP2 on the stack, above the kernels' own."""
    frame = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("temper.", "torch.distributed.fsdp")) and not module.startswith("temper.kernels.gpu"):
            return frame.f_code.co_qualname
    return "other"


class _NoTensors:
    """A checkpoint's tensors, with no data."""

    def __init__(self, config):
        self._shapes = LanguageModel(config).shapes()

    def __contains__(self, name):
        return name in self._shapes

    def __getitem__(self, name):
        return torch.empty(self._shapes[name], dtype=torch.bfloat16, device="cpu")

    def rows(self, name, start, end):
        return torch.empty(end - start, *self._shapes[name][1:], dtype=torch.bfloat16, device="cpu")


@contextmanager
def _standing_in(tracer, config, imbalance):
    resize, all_to_all = torch.UntypedStorage.resize_, Ranks.all_to_all

    def counted_resize(storage, size):  # FSDP2 frees a gathered weight in this way.
        resize(storage, size)
        tracer.count(storage, is_new=False)
        return storage

    def exchange(ranks, rows, sent, received):
        if rows.dtype is torch.int64:  # The number of tokens for each expert.
            return (rows * imbalance).round().long()
        return all_to_all(ranks, rows, sent, received)

    def on_host(store, name, size):
        with tracer.fake:  # Nothing that is made in here is counted.
            buffer = torch.empty(size, dtype=torch.uint8)
        return lambda: buffer

    launchers = [module for name, module in sys.modules.items() if name.startswith(gpu.__name__ + ".")]
    with ExitStack() as stack:
        for owner, name, stand_in in [
            *((module, "launch", lambda *_, **__: None) for module in launchers if hasattr(module, "launch")),
            (backend, "cpu", gpu),
            (torch.cuda, "get_device_capability", lambda _: (9, 0)),
            (torch.cuda, "get_device_properties", lambda _: Mock(multi_processor_count=132)),
            (runtime, "IS_BUILT", False),
            (Checkpoint, "tensors", _NoTensors(config)),
            (TieredStore, "reserve", on_host),
            (Ranks, "all_gather_ints", lambda ranks, own: [list(own)] * ranks.size),
            (Ranks, "all_to_all", exchange),
            (torch.UntypedStorage, "resize_", counted_resize),
        ]:
            stack.enter_context(patch.object(owner, name, stand_in))
        yield


def random_episodes(count, prompt, output, vocab, seed=0):
    """One group, with rewards of 1 and 2 in turn. Each episode has a prompt of its own."""
    rng, mask = random.Random(seed), [False] * prompt + [True] * output
    segments = [Segment(rng.choices(range(vocab), k=len(mask)), mask, [-1.0] * output) for _ in range(count)]
    return [Episode("e", n, [one], Status.FINISHED, 1.0 + n % 2, group=0) for n, one in enumerate(segments)]


def trace_step(recipe, degrees, episodes, imbalance):
    """Traces rank 0, whose group of ranks is given `episodes`. The recipe's model needs only a config.json."""
    tracer, config = Tracer(), open_model(recipe.model).config
    recipe = recipe.model_copy(update={"device": "cpu"})
    budgets = StoreBudgets(0, 0, 0) if recipe.offloads_optimizers else None
    dist.init_process_group("fake", rank=0, world_size=recipe.cluster.trainers, store=FakeStore())
    try:
        mesh = Mesh.create(degrees, kernels.CPU)
        with _standing_in(tracer, config, imbalance), tracer, open_trainer(recipe, budgets, mesh) as trainer:
            trainer.step(episodes, recipe.steps)
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It remembers the meshes.
    return tracer.trace
