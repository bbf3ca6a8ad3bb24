"""The work behind each command. All but `launching` import torch, so `api` loads them late."""
