"""The few hot operations, each compiled for the CPU and written in torch for other devices."""
