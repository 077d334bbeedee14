"""What a captured tensor is: its address, its axes, and the layout of its batch."""
