"""From a Function to steps and emulated nodes, without reading a large weight or calling LLVM."""
