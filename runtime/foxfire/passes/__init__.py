"""Backend-neutral rewrites of a Function. Private."""
