"""What a rule is, what it is shown, and how rules are found."""
