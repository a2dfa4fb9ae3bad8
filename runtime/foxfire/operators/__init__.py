"""One record for each operator, in its family's module. record.py describes it. Private."""
