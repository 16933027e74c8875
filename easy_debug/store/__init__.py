"""Runs on disk, the files that people bring, and moving both."""
