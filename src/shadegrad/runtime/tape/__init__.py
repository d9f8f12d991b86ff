"""What calls leave behind for their gradients, and the walk back along it."""
