"""Compares ways to run one model under the same load, and prices them. `run.bench` is the way in."""
