"""The kinds of model that a repository serves: networks, Python steps and ensembles, and sequences on them."""
