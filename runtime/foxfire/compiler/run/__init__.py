"""How a lowered graph runs: stretches of native steps on a Machine, between nodes that NumPy computes."""
