"""Test functions with known integrals and Sobol' indices."""

import numpy as np

ISHIGAMI_BOUNDS = [(-np.pi, np.pi)] * 3
_PARTS = np.array([(1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.01 * np.pi**8 * (1 / 18 - 1 / 50)])
ISHIGAMI_FIRST = np.r_[_PARTS[:2], 0] / _PARTS.sum()
ISHIGAMI_TOTAL = np.r_[_PARTS[0] + _PARTS[2], _PARTS[1:]] / _PARTS.sum()
BOREHOLE_BOUNDS = [
    (0.05, 0.15),
    (100, 50_000),
    (63_070, 115_600),
    (990, 1110),
    (63.1, 116),
    (700, 820),
    (1120, 1680),
    (9855, 12_045),
]
_A, _U = np.array([2.0, 1.5, 1.0]), np.array([0.3, 0.6, 0.45])


def ishigami(x):
    return np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2


def borehole(x):
    rw, r, tu, hu, tl, hl, length, kw = x.T
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


#: Genz's six families on the unit cube. Each is smooth on the pieces that _U cuts out.
GENZ = {
    "oscillatory": lambda x: np.cos(2 * np.pi * _U[0] + x @ _A),
    "product peak": lambda x: (1 / (_A**-2 + (x - _U) ** 2)).prod(1),
    "corner peak": lambda x: (1 + x @ _A / 3) ** -4,
    "gaussian": lambda x: np.exp(-((x - _U) ** 2) @ _A**2),
    "continuous": lambda x: np.exp(-abs(x - _U) @ _A),
    "discontinuous": lambda x: np.exp(x @ _A) * (x[:, :2] < _U[:2]).all(1),
}


def genz_integral(name):
    nodes, weights = np.polynomial.legendre.leggauss(20)
    axes = [np.r_[u * (nodes + 1) / 2, u + (1 - u) * (nodes + 1) / 2] for u in _U]
    masses = np.einsum("i,j,k->ijk", *(np.r_[u * weights, (1 - u) * weights] / 2 for u in _U))
    return (
        GENZ[name](np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 3)) @ masses.ravel()
    )
