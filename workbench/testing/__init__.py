"""Hypothesis strategies and audits for your own stages and cache code."""
