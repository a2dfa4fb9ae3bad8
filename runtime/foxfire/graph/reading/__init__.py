"""Builds validated graphs from protos."""
