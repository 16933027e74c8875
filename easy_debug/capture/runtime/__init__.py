"""Owns every hook and patch in the job, guards them, and counts its steps."""
