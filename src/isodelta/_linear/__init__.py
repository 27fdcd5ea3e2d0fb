"""A matrix product whose rows do not depend on how many there are."""
