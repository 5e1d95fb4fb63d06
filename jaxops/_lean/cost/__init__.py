"""What a plan costs on its target."""
