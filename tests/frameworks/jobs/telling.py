import os
import sys

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def tell(*facts):
    """In one write, so that ranks' lines do not mix. A float is told by its bits."""
    text = " ".join(fact.hex() if isinstance(fact, float) else str(fact) for fact in facts)
    sys.stdout.write(f"RESULT<{text}>\n")
    sys.stdout.flush()
