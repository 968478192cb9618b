"""The SSD cache that all processes on a machine share."""
