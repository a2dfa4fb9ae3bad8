"""From a Function to steps and emulated nodes. Nothing here compiles code or packs a weight."""
