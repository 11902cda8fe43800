"""Inputs for the tests of single ops."""

import torch
from hypothesis import HealthCheck, settings

from temper import kernels
from temper.kernels import Matrix, Role, Span, Vector
from tests.support.models import CPU

quick = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
BF16 = 6e-3


def weight(values, device=CPU):
    made = (Matrix if values.dim() == 2 else Vector)({"w": len(values)}, *values.shape[1:])
    made.allocate(Role.TRAINED, device)
    made.load({"w": values})
    return made


def rand(*shape):
    return torch.randn(*shape).bfloat16()


def exact(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def spans_for(lengths):
    pages = iter(torch.randperm(sum(map(kernels.pages_for, lengths))).tolist())
    return [Span(length, length, [next(pages) for _ in range(kernels.pages_for(length))]) for length in lengths]
