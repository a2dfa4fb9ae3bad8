"""What every protocol shares: the two ports, rights, budgets, counting and logging.

A protocol gives `GrpcPort` its methods or `HttpPort` its routes, each with the right that it needs. For each request
the port opens a `Visit`, has the `Door` admit it, calls the protocol, and holds the answer against the budgets until
it is sent. The protocol only tells the visit which model and run it serves, and raises to refuse.
"""
