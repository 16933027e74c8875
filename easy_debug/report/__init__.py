"""Words findings, as text, JSON and a page."""
