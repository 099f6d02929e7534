"""The study of the Kalman paper's claims."""
