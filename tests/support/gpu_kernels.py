"""What the tests of the Triton kernels share."""

import random

import torch

from tests.support.models import GPU, relative_error

FP32 = 1e-4
"""Tensor cores truncate as they add."""


def there(*tensors):
    return [None if one is None else one.detach().to(GPU).requires_grad_(one.is_floating_point()) for one in tensors]


def assert_close(tolerance, *pairs):
    errors = [relative_error(ours.cpu(), expected) for ours, expected in pairs]
    assert all(error < tolerance for error in errors), errors  # max() would pass over a NaN.


def cache_for(spans, page_size):
    pages = sum(len(span.pages) for span in spans)
    return torch.full((pages, page_size), torch.nan, dtype=torch.bfloat16, device=GPU)


def cuts(total, seed=0):
    """Slices that cover it, among them single rows and ones that start at odd places."""
    ends = sorted({1, 2, total, *random.Random(seed).sample(range(1, total), 3)})
    return list(map(slice, [0, *ends], ends))
