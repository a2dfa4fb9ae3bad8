"""What records are written with: helpers for kernels, and what each kind of rule sees of a node."""
