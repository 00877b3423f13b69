"""Settings, the clock, worker processes, rounds, telemetry and the machine."""
