"""The backend for NVIDIA's GPUs."""
