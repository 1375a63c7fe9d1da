"""Devices that the client makes out of others, and collectives on them.

Start with `custom.py`, the base class, and its short example in `logging_device.py`. `parallel`
runs each op on several devices, `collectives` combines their results, and `packed` makes one
variable of several.
"""
