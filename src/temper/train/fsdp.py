"""Shards a model's fp32 masters with FSDP2, which gathers one layer at a time in bf16.

A weight that does not train is sharded as the forward pass reads it: in bf16, or as its packed 8-bit copy.

A weight that expert or tensor parallelism divides is never gathered whole. Each part is a parameter of its own, which
is sharded over the ranks that compute with that part.
"""

import warnings
from collections.abc import Iterator, Mapping
from functools import cache

import torch
from torch import Tensor, nn

from temper.kernels import Role, Weight
from temper.models.base import Model, Roles, role_of
from temper.models.decoder import Backbone
from temper.models.tensors import StoredTensors
from temper.parallel.mesh import Mesh
from temper.parallel.ranks import Ranks, Shard, is_sharded, local


def shard_model(
    model: Backbone,
    role: Roles,
    tensors: StoredTensors,
    adapters: Mapping[str, Tensor],
    mesh: Mesh,
    device: torch.device,
) -> None:
    """Divides, allocates and loads `model`. Each rank reads only its own rows of the checkpoint."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard  # These take a second to import.
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    @cache
    def placement(replicas: Ranks) -> ShardPlacementResult:
        assert replicas.device_mesh is not None
        return ShardPlacementResult(None, FSDPMeshInfo(replicas.device_mesh, shard_mesh_dim=0))

    model.divide(mesh).device = device
    for weight in model.weights():
        weight.allocate_for_sharding(role_of(weight, role), device)
    placements = {weight.master: placement(mesh.replicas(weight.ranks)) for weight in model.weights()}
    whole = {master for master in placements if master is not None and not master.is_meta}
    # Keys that layers share are views. That is only a danger to code that changes them in place, and none does.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for module in (*model.layers, model):
        fully_shard(
            module,
            mesh=mesh.world.device_mesh,
            # The final norm and the head are used after the model's `forward`, so they stay gathered until `reshard`.
            reshard_after_forward=module is not model,
            shard_placement_fn=placements.get,
            mp_policy=precision,
            ignored_params=whole,  # The optimizer sums their gradients.
        )
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1)  # Each rank's loss is already its share of the whole batch's mean.
        module.set_force_sum_reduction_for_comms(True)
        module.register_forward_pre_hook(_keep_gradients_in_fp32)
    model.to_empty(device=device)
    for weight in model.weights():
        if weight.master is None or not is_sharded(weight.master):
            weight.load(tensors)
        elif weight.is_master_packed:
            _load_packed(weight, tensors)
        else:
            for name, (rows, start, _) in _shards(weight):
                end = start + len(rows)
                rows.copy_(adapters[name][start:end] if name in adapters else tensors.rows(name, start, end))


def _load_packed(weight: Weight, tensors: StoredTensors) -> None:
    """A packed copy is not laid out by rows, so the ranks pool the rows that they read, and each keeps its bytes."""
    assert weight.master is not None
    replicas, shard = Ranks.sharing(weight.master), local(weight.master)
    rows = weight.ranks.rows(weight.shape[0])
    share = replicas.rows(len(rows))
    slices = weight.slices(rows[share.start : share.stop])
    parts = [tensors.rows(name, part.start, part.stop).bfloat16() for name, part in slices.items()]
    own = torch.cat([torch.empty(0, weight.shape[1], dtype=torch.bfloat16), *parts]).to(shard.device)
    packed = weight.pack(replicas.all_gather(own, replicas.row_counts(len(own)))).view(torch.uint8).flatten()
    kept = replicas.rows(len(packed))
    shard.copy_(packed[kept.start : kept.stop])


def shard_rows(parameter: Tensor, divided_among: Ranks) -> range:
    """The rows of a whole weight that this rank's shard of `parameter` holds."""
    rows, first = Ranks.sharing(parameter).rows(len(parameter)), divided_among.rank * len(parameter)
    return range(first + rows.start, first + rows.stop)


def trained_shards(model: Model, world: Ranks) -> dict[str, Shard]:
    """This rank's share of all that training changes, under checkpoint names. The model need not be sharded."""
    shards: dict[str, Shard] = {}
    for weight in model.weights():
        if weight.master is not None and is_sharded(weight.master):
            shards.update(_shards(weight) if weight.role is Role.TRAINED else ())
        elif world.rank == 0:
            shards |= {name: Shard(rows, 0) for name, rows in weight.master_parts().items()}
    return shards


def _shards(weight: Weight) -> Iterator[tuple[str, Shard]]:
    """A rank's rows of a weight may span several of the checkpoint tensors that are fused in it."""
    assert weight.master is not None
    slices = weight.slices(shard_rows(weight.master, weight.ranks))
    views = torch.split(local(weight.master), [len(rows) for rows in slices.values()])
    for (name, rows), view in zip(slices.items(), views, strict=False):
        yield name, Shard(view, rows.start)


def _keep_gradients_in_fp32(module: nn.Module, _: object) -> None:
    """Autograd would round the gradient of a gathered bf16 parameter to bf16."""
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.dtype is torch.bfloat16:
            parameter.grad_dtype = torch.float32
