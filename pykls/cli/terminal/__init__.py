"""What reads the keyboard and draws on the screen."""
