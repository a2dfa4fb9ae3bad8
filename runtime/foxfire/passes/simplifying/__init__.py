"""Rules that make a graph smaller or quicker. A reference runs without them."""
