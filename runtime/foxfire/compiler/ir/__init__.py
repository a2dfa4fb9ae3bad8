"""What lowering produces and running reads: buffers, views of them, formulas and steps."""
