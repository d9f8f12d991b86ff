"""Devices, tensors, the queue and the buffer pool."""
