"""What every compiled backend shares: all of compiling and running that suits any device. Private.

A backend adds an Emitter, which turns formulas into its own steps; lowerings for the operators that need more than
formulas; and a Machine, which holds memory and launches steps. The interpreter uses the runner alone.
"""
