"""One pass of the reference, judged and overwritten at every module."""
