"""The run format, and the files that people bring."""
