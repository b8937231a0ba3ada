"""Newton-Raphson with a line search, for logistic regression and the Laplace approximation."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import Tensor

from .cg import ConvergenceError

_MAX_STEPS, _MAX_HALVINGS = 200, 40


def newton(
    error: Callable[[Tensor], float],
    direction: Callable[[Tensor], tuple[Tensor, float]],
    state: Tensor,
    tolerance: float,
) -> Iterator[tuple[Tensor, float]]:
    """Yield each state of a convex minimisation with its error, from the start to the minimum.

    Args:
        error: the function to minimise.
        direction: gives the Newton step at a state, and minus the error's slope along it.
        state: the start.
        tolerance: the slope at which one more full step finishes.
    """
    value = error(state)
    yield state, value
    for _ in range(_MAX_STEPS):
        step, slope = direction(state)
        if abs(slope) <= tolerance + 1e-13 * abs(value):
            yield state + step, error(state + step)
            return
        for halvings in range(_MAX_HALVINGS):
            size = 0.5**halvings
            if (trial := error(state + size * step)) < value - 1e-4 * size * abs(slope):
                break
        else:
            raise ConvergenceError(
                "Newton's line search found no descent. Lower the kernel's scale."
            )
        state, value = state + size * step, trial
        yield state, value
    raise ConvergenceError(f"Newton's method did not converge in {_MAX_STEPS} steps.")
