"""Stand-ins for the MUSA driver, runtime, headers and compiler, which run GPU code on the CPU.

This package imports nothing else of musasim, and shares no declaration with the real backend's
binding, so that neither can hide a mistake of the other's.
"""
