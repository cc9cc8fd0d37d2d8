"""`accumulate`: its arguments, and the window that it fills and closes."""
