"""A worker with `--state-dir`, whose tensors outlive its process and outgrow its memory.

Its classes extend those of an ordinary worker, which so pays for none of this.
docs/architecture.md says how the parts fit, and docs/failures.md what they promise.
"""
