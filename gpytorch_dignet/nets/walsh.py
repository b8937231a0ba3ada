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
_PLACES = torch.arange(64, dtype=torch.float64).view(16, 1, 4)
_SIGNS = 1.0 - 2 * ((torch.arange(16).unsqueeze(1) >> torch.arange(3, -1, -1)) & 1).double()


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
    place = torch.arange(digits).to(p) * _LOG2
    finest = (-p.unsqueeze(-1) * place - _LOG2).split(1, dim=-1)
    coarser = (h.log().unsqueeze(-1) - q.unsqueeze(-1) * place).split(1, dim=-1)
    below, parts = torch.zeros_like(finest[0]), []
    for first, other in zip(finest, coarser, strict=True):
        parts.append(below + first)
        below = torch.cat([below, below + other], dim=-1)
    return torch.cat(parts, dim=-1)


def learned_tables(weights: Tensor, p: Tensor, q: Tensor, h: Tensor) -> Tensor:
    """Tabulate ``1 + weight * K`` by bytes, for the series primitive: (..., bytes, 256, 2).

    With ``s_a = +-1`` for digit ``a``, K is the sum over ``a`` of
    ``2^(-p a) s_a / 2 * prod_(b<a) (1 + h 2^(-q b) s_b)``. Terms lost in rounding are left out.
    """
    weights, p, q, h = (value.double()[..., None, None, None] for value in (weights, p, q, h))
    place, signs = _PLACES.to(p.device), _SIGNS.to(p.device)
    sizes, gains = torch.exp2(-p * place - 1), h * torch.exp2(-q * place)
    bounds = sizes.detach().flatten(-3) * (1 + gains.detach()).flatten(-3).cumprod(-1)
    count = 4 * max(int((bounds.reshape(-1, 4, 16).amax((0, 2)) > 1e-16).sum()), 1)
    # Tabulate four digits at a time, and then join the halves of each byte.
    products = (1 + gains[..., :count, :, :] * signs).cumprod(-1)
    before = torch.nn.functional.pad(products[..., :-1], (1, 0), value=1)
    sums = ((weights * sizes)[..., :count, :, :] * signs * before).sum(-1) + (
        place[:count, :, 0] == 0
    )
    halves = torch.stack([sums, products[..., -1]], dim=-1)
    high, low = halves[..., ::2, :, None, :], halves[..., 1::2, None, :, :]
    return torch.addcmul(high * high.new_tensor([1, 0]), high[..., 1:], low).flatten(-3, -2)
