"""Descriptions of hardware, as data, and the costs that follow from them."""
