"""Kernel generators. Each emits the code for one chunk of one step."""
