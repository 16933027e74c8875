"""What a run says, as types, and the one codec that reads and writes them."""
