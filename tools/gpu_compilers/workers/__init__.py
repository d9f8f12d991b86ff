"""What runs in a child process, on a mock device."""
