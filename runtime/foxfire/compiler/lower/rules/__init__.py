"""The lowerings that need only views and formulas, and so suit any backend: a module for each family."""
