"""What every layer uses: dtypes, switches, counts, threads and signals."""
