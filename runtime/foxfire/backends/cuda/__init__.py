"""The backend that compiles a Function with Triton for an NVIDIA GPU. docs/gpu.md explains it. Private."""
