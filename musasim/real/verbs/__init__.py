"""libibverbs and librdmacm, through cffi."""
