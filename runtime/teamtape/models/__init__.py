"""Adapters for model servers."""
