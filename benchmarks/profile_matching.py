"""How much of each model's measured time `compare` matches with a predicted kernel.

    python -m benchmarks.profile_matching DATA [--only NAME ...] [--unmatched]

It needs no quiet machine and no calibration. The light models of the onnx wheel are added.
"""

import argparse
import warnings
from pathlib import Path

import costmodel
from benchmarks.models import bindings_of, model_files
from costmodel.calibration.cpu.datasheet import host_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--unmatched", action="store_true", help="list the longest unmatched kernels")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    host, shares = host_device("host"), {}
    print(f"{'model':<32}{'kernels':>8}{'matched':>9}{'by node':>9}{'one to one':>12}")
    for path in model_files(arguments.data):
        if arguments.only and path.stem not in arguments.only:
            continue
        options = bindings_of(path)
        run = costmodel.measure(path, warmup=0, runs=1, **options)
        estimate = costmodel.estimate(path, host, threads=1, **options | {"shapes": run.shapes})
        comparison = costmodel.compare(estimate, run)
        table, shares[path.stem] = comparison.table, comparison.matched_share
        paired = table[(table["kernels"].map(len) == 1) & (table["reference_kernels"].map(len) == 1)]
        print(
            f"{path.stem:<32}{len(run.kernels):>8}{comparison.matched_share:>9.1%}"
            f"{comparison.share_by_level.get('node', 0):>9.1%}"
            f"{paired['measured_s'].sum() / run.kernel_sum_s:>12.1%}",
            flush=True,
        )
        if arguments.unmatched:
            for row in table[table["predicted_s"].isna()].nlargest(3, "measured_s").itertuples():
                print(f"    {row.measured_s / run.kernel_sum_s:.2%} {row.op} {row.name} {row.nodes[:3]}")
    least = min(shares, key=shares.__getitem__)
    print(f"{len(shares)} models; the least matched is {least}, at {shares[least]:.1%}")


if __name__ == "__main__":
    main()
