"""One reader a file format. None of them runs code from a file."""
