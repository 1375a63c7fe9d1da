"""The `teletensor` command.

Start with `main.py`, which has every command and its flags. Each command's work is in a file of its
own: `status`, `evict`, `certs`, `inspection`, `demo`, and the folder `bench`. `serve` hands over to
the server's supervisor; no other part of the client imports the server.
"""
