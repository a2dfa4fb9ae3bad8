"""What every protocol shares: the two ports, rights, budgets, counting and logging."""
