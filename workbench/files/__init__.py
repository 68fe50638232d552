"""Readers for presets, prompt sets and request logs, and writers for presets."""
