"""Every speed ratio, from one run, with compile time apart."""

import argparse

from benchmarks import speed_almond, speed_distribution
from benchmarks.timing import table
from problems import mixed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toenail", help=mixed.toenail.__doc__)
    toenail = parser.parse_args().toenail
    print(table(speed_distribution.rows()), flush=True)
    for row in speed_almond.rows(toenail):
        print(table([row]).splitlines()[-1], flush=True)
