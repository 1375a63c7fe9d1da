"""Contexts on workers that another system places."""

from teletensor._launch.ray_actors import ray as ray
from teletensor._launch.slurm import slurm as slurm
from teletensor._launch.ssh import ssh as ssh
