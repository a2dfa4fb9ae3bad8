"""From a Function to steps and emulated nodes, without calling LLVM."""
