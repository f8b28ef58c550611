"""LeRobot data sets of the versions 2.x and 3.x."""
