"""How each op is computed from JAX arrays. Nothing here knows of slots, strides or the tape.

The rules are in `rules/`, one file for each family; `registry.py` says how to write one.
"""
