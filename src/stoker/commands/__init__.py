"""The work behind each command. These modules import torch, so `api` loads them late."""
