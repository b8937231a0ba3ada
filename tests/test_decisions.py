import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_dignet import decide, expected_loss


@given(st.integers(0, 1000), st.integers(2, 6), st.floats(0, 1))
def test_decisions_minimise_the_expected_loss(seed, classes, cost):
    rng = np.random.default_rng(seed)
    table, loss = rng.dirichlet(np.ones(classes), 20), rng.random((classes, classes + 1))
    assert decide(torch.tensor(table)).tolist() == table.argmax(1).tolist()
    assert decide(table, reject_cost=cost).mask.tolist() == (table.max(1) < 1 - cost).tolist()
    by_hand = [
        min(range(classes + 1), key=lambda j, row=row: sum(row * loss[:, j])) for row in table
    ]
    assert decide(table, loss).tolist() == by_hand


def test_a_rejected_row_cannot_pass_for_a_class():
    with pytest.raises(IndexError):
        np.array(["no", "yes"])[decide([[0.5, 0.5]], reject_cost=0.1)]


@pytest.mark.parametrize(
    ("table", "loss"),
    [([[0.2, 0.2]], None), ([[1.5, -0.5]], None), ([[0.5, 0.5]], np.eye(3)), ([[np.nan, 1]], None)],
)
def test_refuses_what_is_not_a_table_of_probabilities(table, loss):
    with pytest.raises(ValueError, match=r"probabilit|one row for each"):
        expected_loss(table, loss)
