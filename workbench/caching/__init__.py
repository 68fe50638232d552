"""Contexts, cache kinds, the prefix tree, lossy caches and their inspection."""
