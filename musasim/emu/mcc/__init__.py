"""The stand-in compiler: it rewrites MUSA source as C++, and has GCC compile that.

The toolkit runs its own copy of this package, which starts without loading musasim. So imports
within it are relative.
"""
