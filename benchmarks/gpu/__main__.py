"""Time the GPU stages on a simulated median scan and print a Markdown table. Exit with 1 if a row is not measured."""

import argparse
import sys

from benchmarks.gpu.table import NOT_MEASURED, format_table
from benchmarks.gpu.worker import measure_with_timeout
from benchmarks.gpu.workload import MEDIAN_WORKLOAD, SMALL_WORKLOAD
from splatlabel.common.device import choose_device
from splatlabel.common.errors import InputError


def main() -> int:
    arguments = _parse_arguments()
    workload = SMALL_WORKLOAD if arguments.small else MEDIAN_WORKLOAD
    results = measure_with_timeout(workload, arguments.device, timeout_s=arguments.limit_s)
    table = format_table(results, workload, arguments.device)
    print(table)
    return int(NOT_MEASURED in table)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="use a few small views and networks, as a smoke test")
    parser.add_argument("--limit-s", type=float, default=900, help="timeout, after which the partial table is printed")
    arguments = parser.parse_args()
    try:
        choose_device(arguments.device)
    except InputError as error:
        parser.error(f"{error} --small")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
