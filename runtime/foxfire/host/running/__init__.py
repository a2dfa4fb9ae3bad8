"""Queues runs, joins them into batches, and computes their partitions on idle devices."""
