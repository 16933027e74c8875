"""Findings as data, their evidence, and their ranking."""
