"""Faults that a simulated run can be asked to suffer."""


class Fault:
    pass
