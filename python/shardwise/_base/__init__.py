"""What every other folder uses. Importing this one must not import torch."""
