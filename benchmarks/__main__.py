"""Run the benchmarks, one at a time. Leave the machine otherwise idle."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import deployed, local, people, rounds, server, shadows, tables
from benchmarks.sides import write_stand_in

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        server.startup,
        server.history,
        server.aggregation,
        server.spectral,
        tables.tables,
        local.augmentation,
        local.kernels,
        local.evidence,
        people.many_people,
        people.people_in_a_row,
        rounds.scale,
        rounds.memory,
        rounds.skew,
        rounds.speed,
        rounds.accuracy,
        shadows.shadows,
        deployed.deployed,
        deployed.idle,
    )
}


def main() -> None:
    """Run the benchmarks that the command line chooses, and print their figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="CIFAR-10 as an .npz file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if (data := arguments.data) is None:
            print("No data was given, so random images of CIFAR-10's number and size stand in.")
            write_stand_in(data := Path(folder) / "stand-in.npz")
        for name in arguments.only:
            for line in BENCHMARKS[name](data.resolve()):
                print(line, flush=True)


if __name__ == "__main__":
    main()
