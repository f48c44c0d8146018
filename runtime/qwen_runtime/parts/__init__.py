"""What runs beside a runner: adapters, a drafter and the vision tower."""
