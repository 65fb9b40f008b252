"""Device capabilities, device maps, the host allocator and host-device transfers."""
