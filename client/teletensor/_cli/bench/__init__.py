"""`teletensor bench`. Each contestant is a process that runs the same cases on request."""
