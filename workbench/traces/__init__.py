"""The record of a run, its replay and its file format."""
