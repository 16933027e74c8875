"""Helpers that a person calls inside a job. They work with recording off."""
