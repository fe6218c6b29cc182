"""Devices, the process group and files. Import the submodules: only some of them need torch."""
