"""Set-up, and helpers of the tests and the manual."""
