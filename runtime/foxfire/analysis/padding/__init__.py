"""Proves that the masked positions of a padded batch reach no output.

The inputs are [row, position, ...]. A position is *kept* where the mask is not 0, and otherwise *dropped*. The proof
does not ask what the model makes of its mask. It finds the values that would have to hide the dropped positions,
and leaves it to each run to check `conditions` on them, which are cheap to compute.
"""
