"""The Open Inference Protocol (KServe v2): one core, with gRPC and REST in front of it. Private."""
