"""What the client and the worker share: the protocol's messages, and how they travel.

Start with `protocol.py`, and with `worker_pb2`, which is generated from `protos/`.

- What a message holds: `dtypes`, `codec` (arrays), `chunks` (large arrays), `packs` (many arrays),
  `attrs`, `graphs` and `errors`. `limits` checks an op's size.
- Naming and reaching a worker: `addresses`, `device_names`, `credentials` and `grpc_stub`.
  `grpc_forks` keeps gRPC safe in a program that forks.
- Delivery: `sequencer` gets each message across exactly once. `shortcut` and `grpc_shortcut` go
  around gRPC between processes on one machine. `frames`, `sockets`, `grpc_dialling` and
  `grpc_data_port` do so between machines.
- Small tools for both sides: `bell` (waiting), `summary` (short texts) and `text_files`.
"""
