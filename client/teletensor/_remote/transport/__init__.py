"""What carries a link and large values to a worker: gRPC, behind an interface."""
