"""What every run is made of: the accounts, and the tasks that read its streams."""
