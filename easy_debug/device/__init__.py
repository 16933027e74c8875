"""The only calls into torch's devices and dispatcher state."""
