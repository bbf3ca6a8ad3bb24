"""The training loop and its parts. It knows tasks only through their protocol."""
