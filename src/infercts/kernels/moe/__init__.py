"""Routing, and experts that are grouped on the device."""
