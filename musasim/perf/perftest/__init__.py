"""perftest's eight tools. `api` is the way in; it loads NumPy, which `--help` must not wait for."""
