"""Runs us and each installed peer in turn on the same files, and prints medians, ratios and peak memory."""

import argparse
import logging
import os
import statistics
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks import chart
from benchmarks.inputs import Inputs
from benchmarks.measure import Measure, isolated, measure
from benchmarks.studies import STUDIES
from benchmarks.workloads import WORKLOADS, Contenders


def compare(name: str, contenders: Contenders, rounds: int, seconds: float) -> dict[str, float]:
    results: defaultdict[str, list[Measure]] = defaultdict(list)
    for _ in range(rounds):
        for contender, make in list(contenders.items()):
            try:
                results[contender].append(isolated(partial(measure, make, seconds)))
            except ImportError as error:
                print(f"{name}: {contender} is left out: {error}")
                del contenders[contender], results[contender]
    medians = {key: Measure(*map(statistics.median, zip(*each, strict=True))) for key, each in results.items()}
    rivals = {key: each.rate for key, each in medians.items() if not key.startswith("ours")}
    for key, each in medians.items():
        ratios = ", ".join(f"{each.rate / rate:.2f}× {rival}" for rival, rate in rivals.items() if key not in rivals)
        figures = f"{each.rate:>9,.0f} {each.first_epoch:>11,.0f} {each.first_batch:>9.2f} {each.memory:>8,.0f}"
        print(f"{name:<17} {key:<16} {figures}  {ratios}", flush=True)
    return {key: each.rate for key, each in medians.items()}


def run(name: str, inputs: Inputs, arguments: argparse.Namespace) -> dict[str, float]:
    with inputs.cleanup:
        if name in STUDIES:
            STUDIES[name](inputs)
            return {}
        try:
            contenders = WORKLOADS[name](inputs)
        except ImportError as error:
            print(f"{name} is left out: {error}")
            return {}
        contenders = {key: each for key, each in contenders.items() if key.startswith(arguments.only or "")}
        return compare(name, contenders, arguments.rounds, arguments.seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join([*WORKLOADS, *STUDIES])}")
    parser.add_argument("--samples", type=Path, required=True, help="the public sample sets; see docs/benchmarks.md")
    parser.add_argument("--scratch", type=Path, default=platformdirs.user_cache_path("datamodules-benchmarks"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time of a round's timed epochs")
    parser.add_argument("--only", help="only contenders whose name starts with this")
    parser.add_argument("--chart", type=Path, help="a picture to draw of the published recipes, with matplotlib")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*WORKLOADS, *STUDIES}:
        parser.error(f"unknown: {', '.join(unknown)}")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    inputs = Inputs(arguments.samples.absolute(), arguments.scratch.absolute())
    os.environ["DATAMODULES_HOME"] = str(inputs.scratch / "home")

    print(f"{'workload':<17} {'loader':<16} samples/s first epoch 1st batch  peak MB  ratios")
    # Apart, or the next would reuse this one's heap and seem to need less memory.
    rates = {
        name: isolated(partial(run, name, inputs, arguments)) for name in arguments.names or [*WORKLOADS, *STUDIES]
    }
    if arguments.chart:
        chart.draw({name: own for name, own in rates.items() if name in chart.TITLES and own}, arguments.chart)


if __name__ == "__main__":
    main()
