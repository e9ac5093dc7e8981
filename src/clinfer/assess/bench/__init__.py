"""Compares ways to run one model under the same load, and prices them."""

from clinfer.assess.bench.model import read_model
from clinfer.assess.bench.run import BenchOptions, bench
from clinfer.assess.bench.workload import make_workload

__all__ = ["BenchOptions", "bench", "make_workload", "read_model"]
