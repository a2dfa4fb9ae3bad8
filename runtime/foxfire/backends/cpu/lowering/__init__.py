"""This backend's Emitter, and its lowerings of the operators that need more than formulas."""
