"""Which weights and modules of two code bases are counterparts, as the values of the weights show."""
