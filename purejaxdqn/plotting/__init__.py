"""Every Matplotlib figure. Each module declares the plain data that its plots take."""
