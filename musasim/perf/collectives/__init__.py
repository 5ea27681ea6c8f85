"""Collectives: their schedules, running them on ranks, and timing them."""
