"""What every back end provides, the plans that they make, and the reference back end."""
