"""Running a data set, and the folder that it is stored in."""
