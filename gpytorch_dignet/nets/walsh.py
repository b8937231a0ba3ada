"""The one-dimensional digitally shift invariant kernels: their values and Walsh coefficients.

A kernel is ``K(x) = sum_k c_k wal_k(x)`` over k >= 1, where x is the digit-wise difference (XOR)
of its arguments. Bit ``a`` of k stands for digit ``a`` of x, and digit 0 is the coarsest.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

#: Binary digits kept of a number in [0, 1): as many as float64 converts exactly.
PRECISION = 53
_LOG2 = math.log(2)


def to_digits(x: Tensor) -> Tensor:
    """Return the leading digits of numbers in [0, 1] as integers; 1 lies in the last box."""
    return (x.detach().double() * 2.0**PRECISION).long().clamp_max(2**PRECISION - 1)


def fixed_order_values(difference: Tensor, order: int) -> Tensor:
    """Evaluate the kernel of order 1 to 4 in float64, in the closed forms that qmcpy uses."""
    x = difference.double() * 2.0**-PRECISION
    beta = (1 - torch.frexp(x).exponent).double()  # the place of the first nonzero digit
    t = torch.where(difference == 0, 0, torch.exp2(-beta))
    if order == 1:
        return 1 - 3 * t
    if order == 2:
        return 5 / 2 * (1 - t) - beta * x - 1
    if order == 3:
        return 43 / 18 * (1 - t**2) - 5 * (1 - t) * x + beta * x**2 - 1
    octal = sum(((difference >> (PRECISION - 1 - a)) & 1).double() / 8**a for a in range(20))
    cubic = 5 * (1 - t) * x**2 - 43 / 9 * (1 - t**2) * x - 2 / 3 * beta * x**3
    return 701 / 294 * (1 - t**3) + cubic - beta * octal / 24 - 1


def fixed_order_log_coefficients(order: int, digits: int) -> Tensor:
    """Return ``log c_k`` for ``1 <= k < 2 ** digits``."""
    rest = torch.arange(1, 1 << digits, dtype=torch.float64)
    if order == 1:
        return (1 - 2 * torch.frexp(rest).exponent.double()) * _LOG2
    places = torch.zeros_like(rest)
    for _ in range(order):  # c_k = 2 ** -(the sum of the places of k's finest `order` digits)
        place = torch.frexp(rest).exponent.double()
        places, rest = places + place, (rest - torch.exp2(place - 1)).clamp_min(0)
    return -places * _LOG2


def learned_log_coefficients(p: Tensor, q: Tensor, h: Tensor, digits: int) -> Tensor:
    """Return ``log c_k`` for ``1 <= k < 2 ** digits``, along a new last dimension.

    With k's set digits ``a_1 > a_2 > ...``, ``c_k = 2^(-p a_1) / 2 * prod_(i>1) h 2^(-q a_i)``.
    """
    place = torch.arange(digits, device=p.device) * _LOG2
    finest = (-p.unsqueeze(-1) * place - _LOG2).split(1, dim=-1)
    coarser = (h.log().unsqueeze(-1) - q.unsqueeze(-1) * place).split(1, dim=-1)
    below, parts = torch.zeros_like(finest[0]), []
    for first, other in zip(finest, coarser, strict=True):
        parts.append(below + first)
        below = torch.cat([below, below + other], dim=-1)
    return torch.cat(parts, dim=-1)


def learned_values(difference: Tensor, p: Tensor, q: Tensor, h: Tensor) -> Tensor:
    """Sum the learned series at differences (..., N), for parameters of shape (...).

    With ``s_a = +-1`` for digit ``a``, the sum is
    ``sum_a 2^(-p a) s_a / 2 * prod_(b<a) (1 + h 2^(-q b) s_b)``, tabulated eight digits at a time.
    """
    p, q, h = (value.double()[..., None, None] for value in (p, q, h))
    offset, byte = torch.arange(8, device=p.device), torch.arange(256, device=p.device)
    signs = 1 - 2 * ((byte[:, None] >> (7 - offset)) & 1)
    total, carried = p.new_zeros(()), p.new_ones(())
    for first in range(0, PRECISION, 8):
        place = first + offset
        products = (1 + h * torch.exp2(-q * place) * signs).cumprod(-1)
        before = torch.cat([torch.ones_like(products[..., :1]), products[..., :-1]], dim=-1)
        sums = (torch.exp2(-p * place - 1) * signs * before).sum(-1)
        index = ((difference << 3) >> (PRECISION - 5 - first)) & 255
        total = total + carried * sums.take_along_dim(index, dim=-1)
        carried = carried * products[..., -1].take_along_dim(index, dim=-1)
    return total
