"""What a device is: its specification, its backend and its memory account."""
