"""Replay buffers: uniform or prioritised, with n-step returns, and PQN's rollout buffer."""
