"""A child process for `spawn`, which prints its OpenMP thread count and its usable CPUs."""

import os

from server.process import get_usable_cpu_count


def main():
    print(os.environ["OMP_NUM_THREADS"], get_usable_cpu_count())
