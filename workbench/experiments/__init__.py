"""Sweeps, metrics, statistics, loop diagnosis, cache fidelity and simulation."""
