"""What the benchmarks share: arguments, one process for each run, and Markdown tables."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

Record = dict[str, Any]
OURS = "dignet"


def parser(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    if data:
        text = "a folder of NAME.npz files with x_train, y_train, x_test and y_test"
        arguments.add_argument("data", type=Path, help=text)
    arguments.add_argument("--out", type=Path, default=Path("results"), help="for tables and plots")
    return arguments


def comparison_parser(
    description: str | None, sets: list[str], seeds: int
) -> argparse.ArgumentParser:
    arguments = parser(description)
    arguments.add_argument("--sets", nargs="+", default=sets)
    arguments.add_argument("--skip", nargs="*", default=[], help="methods to leave out")
    arguments.add_argument("--seeds", type=int, default=seeds, help="for this package's estimator")
    return arguments


def load(folder: Path, name: str) -> tuple[np.ndarray, ...]:
    with np.load(folder / f"{name}.npz") as data:
        return tuple(data[key] for key in ("x_train", "y_train", "x_test", "y_test"))


def best_time(function: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _measure(function: Callable[..., Iterable[Record]], *args: Any) -> list[Record]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002 (peers draw from the global state)
    records = list(function(*args))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return [record | {"peak GB": peak / 1e9} for record in records]


def run(out: Path, key: str, function: Callable[..., Iterable[Record]], *args: Any) -> list[Record]:
    """Run in a new process, for its own peak memory. A run that ``out`` already holds is reused."""
    path = out / "runs" / f"{key}.json"
    if not path.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            records = pool.submit(_measure, function, *args).result()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(records))
        print(
            key,
            {name: f"{v:.4g}" for name, v in records[-1].items() if isinstance(v, float)},
            flush=True,
        )
    return json.loads(path.read_text())


def _seeds(count: int, evaluate: Callable[..., Iterable[Record]], *args: Any) -> list[Record]:
    return [record for seed in range(count) for record in evaluate(*args, seed)]


def compare(
    args: argparse.Namespace,
    name: str,
    evaluate: Callable[..., Any],
    ours: tuple,
    peers: dict[str, tuple],
) -> dict[str, list[Record]]:
    """Run our estimator for each seed, and each peer: a function with its steps or options."""
    found = {}
    if OURS not in args.skip:
        runs = run(args.out, f"{name} {OURS}", _seeds, args.seeds, evaluate, args.data, name, *ours)
        numbers = [key for key, value in runs[0].items() if isinstance(value, float)]
        found[OURS] = [runs[0] | {key: float(np.mean([r[key] for r in runs])) for key in numbers}]
    for label, method in peers.items():
        if label not in args.skip:
            found[label] = run(args.out, f"{name} {label}", evaluate, args.data, name, *method)
            for record, steps in zip(
                found[label], method[-1] if isinstance(method[-1], list) else [], strict=False
            ):
                record["budget"] = f", {steps} steps"
    return found


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(text)


def report(
    stem: Path, results: dict[str, dict[str, list[Record]]], columns: dict[str, str]
) -> None:
    """Write a table of the columns, in their formats, and plot the first against time."""
    rows = [
        (
            name,
            label + record.get("budget", ""),
            *(format(record[c], f) for c, f in columns.items()),
        )
        for name, found in results.items()
        for label, records in found.items()
        for record in records
    ]
    write_table(stem.with_suffix(".md"), ("data", "method", *columns), rows)
    _plot(stem.with_suffix(".png"), results, next(iter(columns)))


def _plot(path: Path, results: dict[str, dict[str, list[Record]]], score: str) -> None:
    import matplotlib.pyplot as plt

    methods = list(dict.fromkeys(method for found in results.values() for method in found))
    rows = -(-len(results) // 4)
    figure, axes = plt.subplots(
        rows, 4, figsize=(12, 2.5 * rows + 0.5), squeeze=False, layout="constrained"
    )
    handles = {}
    for axis, (name, found) in zip(axes.flat, results.items(), strict=False):
        for method, records in found.items():
            style = {"marker": "*", "markersize": 14} if method == methods[0] else {"marker": "o"}
            points = ([record[key] for record in records] for key in ("seconds", score))
            (handles[method],) = axis.semilogx(*points, color=f"C{methods.index(method)}", **style)
        axis.set(title=name, xlim=(0.2, 400))
    for axis in axes.flat[len(results) :]:
        axis.remove()
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=5)
    figure.supxlabel("seconds to fit and predict")
    figure.supylabel(score)
    figure.savefig(path, dpi=80)
