"""What lowering produces, and how it runs: stretches of native steps between emulated nodes."""
