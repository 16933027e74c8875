"""The words for each kind of evidence."""
