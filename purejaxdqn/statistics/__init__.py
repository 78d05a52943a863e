"""Point estimates and confidence intervals over seeds."""
