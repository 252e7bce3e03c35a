"""Muon's matrix products. The core decides which matrices there are, and where each is done."""

import torch
from torch import Tensor

from shardwise._base.native import core

# The Gram form's rounding errors compound, so it starts anew from the matrix after this many steps.
_STEPS_BEFORE_RESTART = 2


@torch.no_grad()
def orthogonalize(values: Tensor, matrix: core.MuonMatrix) -> None:
    """Brings the singular values of the flat `values` near 1, in place."""
    view = values.view(matrix.count, matrix.rows, matrix.columns).squeeze(0)
    dtype = torch.float32 if matrix.in_fp32 else torch.bfloat16
    is_tall = matrix.rows > matrix.columns
    with torch.autocast(values.device.type, enabled=False):
        x = (view.mT if is_tall else view).to(dtype)
        if matrix.in_gram_form:
            # This form is too coarse in bf16, and most CPUs have no fast fp16.
            inner = torch.float16 if x.is_cuda and not matrix.in_fp32 else torch.float32
            x = iterate_on_gram(_normalized(x.float(), matrix).to(inner), matrix)
        else:
            x = iterate(_normalized(x, matrix), matrix)
        if matrix.factor != 1:
            x = x * matrix.factor
        view.copy_((x.mT if is_tall else x).to(dtype))


def _normalized(x: Tensor, matrix: core.MuonMatrix) -> Tensor:
    """The Frobenius norm bounds every singular value."""
    norm: Tensor = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)
    return x / norm.clamp(min=matrix.eps)


def _add_product(term: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
    """Returns `beta * term + alpha * a @ b`, rounded once."""
    return (term.addmm if term.ndim == 2 else term.baddbmm)(a, b, beta=beta, alpha=alpha)


def iterate(x: Tensor, matrix: core.MuonMatrix) -> Tensor:
    linear, cubic, quintic = matrix.coefficients
    for _ in range(matrix.steps):
        gram = x @ x.mT
        x = _add_product(x, _add_product(gram, gram, gram, cubic, quintic), x, linear)
    return x


def iterate_on_gram(x: Tensor, matrix: core.MuonMatrix) -> Tensor:
    """Each step multiplies `x` by a polynomial in its Gram matrix. This multiplies those small
    square factors together, and touches the wide `x` only at the ends of a run of steps."""
    linear, cubic, quintic = matrix.coefficients
    for steps in (_STEPS_BEFORE_RESTART, matrix.steps - _STEPS_BEFORE_RESTART):
        gram, product = x @ x.mT, None
        for left in reversed(range(steps)):
            higher = _add_product(gram, gram, gram, cubic, quintic)
            if product is None:
                product = higher.clone()
                product.diagonal(dim1=-2, dim2=-1).add_(linear)
            else:
                product = _add_product(product, product, higher, linear)
            if left:
                half = _add_product(gram, gram, higher, linear)
                gram = _add_product(half, higher, half, linear)
        assert product is not None
        x = product @ x
    return x
