"""NumPy operators, a module for each family. Private."""
