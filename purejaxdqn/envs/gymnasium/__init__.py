"""The adapter for Gymnasium environments, which the compiled loop steps through host callbacks."""
