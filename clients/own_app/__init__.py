"""What a user's own Flower app adds at its sites, so that `Forgettable` can forget one."""
