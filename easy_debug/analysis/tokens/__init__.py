"""Which token each row of an activation belongs to."""
