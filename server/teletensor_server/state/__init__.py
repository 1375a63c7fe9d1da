"""What a worker holds for its clients.

A `Worker` has a `Context` for each client. A context maps handles to slots (`memory/`), and has
executors that run the ops which fill those slots (`execution/`).
"""
