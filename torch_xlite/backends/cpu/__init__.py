"""The backend for XLA's CPU platform. `backend.py` ties its parts together."""
