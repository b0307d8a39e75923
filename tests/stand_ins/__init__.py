"""Stand-ins for hardware and services. Each says what it does, and what it cannot."""
