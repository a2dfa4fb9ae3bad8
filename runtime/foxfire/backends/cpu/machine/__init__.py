"""From Python functions to running machine code: the builder, LLVM, the cache and the threads."""
