"""RAFT, I3D and clips."""
