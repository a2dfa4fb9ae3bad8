"""Devices, placement and scheduling. Private."""
