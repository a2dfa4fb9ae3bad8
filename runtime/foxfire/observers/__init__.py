"""What watches the runs of a host: trace exporters and captures. Private."""
