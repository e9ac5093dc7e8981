"""What a frame costs in energy, and the move between a frugal device and a fast one."""
