"""From Python functions to running machine code: the builder, LLVM, the cache, the threads and the Machine."""
