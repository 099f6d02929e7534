"""The parts of study_kalman.py."""
