"""Devices, process groups and the watchdog. Import the submodules directly, since only some of them need torch."""
