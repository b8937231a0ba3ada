"""One rank of the tests in test_ranks.py: ``python rank.py CHECK RANK SIZE STORE``."""

import copy
import os
import sys
from unittest import mock

import gpytorch
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gpytorch_dignet as dignet
from gpytorch_dignet.data import cells, training_set
from gpytorch_dignet.solver import landmarks, weight_space


def sample(n, d):
    rng = np.random.default_rng(0)
    x = rng.random((n, d))
    return x, np.sin(6 * x[:, 0]) * np.cos(4 * x[:, -1]) + 0.2 * rng.normal(size=n)


def own(array):
    """Uneven shards, of which the first of three is empty."""
    cuts = [0, len(array) // 7][3 - dist.get_world_size() :]
    return np.split(array, cuts)[dist.get_rank()]


def regression():
    for n, d in (300, 4), (2400, 2), (2400, 4):
        (x, y), half = sample(n, d), n // 2
        models = [dignet.DigitalNetGPRegressor(distributed=flag) for flag in (True, False)]
        for rows in slice(half), slice(half, None):
            models[0].partial_fit(own(x[rows]), own(y[rows]))
            models[1].partial_fit(x[rows], y[rows])
            (mean, std), expected = (m.predict(x[:300], True, include_noise=False) for m in models)
            assert np.std((mean - expected[0]) / std) < 0.1
            assert np.std(std / expected[1] - 1) < 0.05


@mock.patch.multiple(weight_space, _NESTING_RATIO=3, _INNER_STEPS=3)
def nested():
    x, y = sample(1600, 4)
    found = dignet.DigitalNetGPRegressor(distributed=True).fit(own(x), own(y)).predict(x)
    mean, std = dignet.DigitalNetGPRegressor().fit(x, y).predict(x, True, include_noise=False)
    assert np.std((found - mean) / std) < 0.1


def classification():
    x, y = sample(1500, 4)
    x, labels = x[np.argsort(y)], np.sort(y) > 0  # so that a rank has only one class
    found = dignet.DigitalNetGPClassifier(distributed=True).fit(own(x), own(labels))
    expected = dignet.DigitalNetGPClassifier().fit(x, labels)
    assert np.abs(found.predict_proba(x) - expected.predict_proba(x)).max() < 0.02


def traffic():
    def bytes_sent_to_the_first(n, d):
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
            mock.patch.object(
                dist, "broadcast_object_list", wraps=dist.broadcast_object_list
            ) as objects,
        ):
            model = dignet.DigitalNetGPRegressor(distributed=True).fit(*map(own, sample(n, d)))
        table = 16 * model.surfaces_[0].geometry.layout.size
        assert all(call.args[0].numel() in (2, table) for call in sums.call_args_list)
        return sum(len(call.args[0][0]) for call in objects.call_args_list if call.args[1] > 0)

    for d in 2, 4:
        assert bytes_sent_to_the_first(16_000, d) <= 1.2 * bytes_sent_to_the_first(4000, d)


def errors():
    x, y = sample(2000, 4)
    y[-1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        dignet.DigitalNetGPRegressor(distributed=True).fit(own(x), own(y))


def lost_rank():
    x, y = sample(2000, 4)
    if dist.get_rank() == 1:
        landmarks.Landmarks.precondition = lambda *_, **__: os._exit(0)
    model = dignet.DigitalNetGPRegressor(distributed=True)
    with pytest.raises(RuntimeError, match=r"Connection (closed|reset)"):
        model.fit(own(x), own(y))
    assert not hasattr(model, "surfaces_")


def data_parallel():
    x, y = (torch.tensor(array).float() for array in sample(600, 2))
    labels, rows = (y > 0).long(), slice(dist.get_rank(), None, dist.get_world_size())
    model, likelihood = (
        dignet.DigitalNetVariationalGP(x, labels),
        dignet.LogisticBernoulliLikelihood(),
    )
    alone = copy.deepcopy(model)
    for module, inner, batch in (DistributedDataParallel(model), model, rows), (alone, alone, ...):
        elbo = gpytorch.mlls.VariationalELBO(likelihood, inner, len(x))
        optimiser = torch.optim.SGD(inner.parameters(), lr=0.5)
        for _ in range(5):
            optimiser.zero_grad()
            (-elbo(module(x[batch]), labels[batch])).backward()
            optimiser.step()
    assert model.eval()(x).mean.std() > 0.01
    torch.testing.assert_close(model(x).mean, alone.eval()(x).mean, atol=1e-4, rtol=0)


if __name__ == "__main__":
    checks, rank, size, store = sys.argv[1:]
    training_set.SAMPLE_ROWS, weight_space.BATCH_ROWS, cells.MAX_CELLS = 500, 512, 512
    weight_space._NESTING_RATIO = 100  # nesting on so small a sample is slow
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=int(size))
    for check in checks.split(","):
        globals()[check]()
    dist.destroy_process_group()
