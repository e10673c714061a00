"""Letting tms decide which tags are resident."""
