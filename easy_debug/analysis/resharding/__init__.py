"""How pieces on several ranks make one tensor."""
