"""Makes training imagery: band stacks with heights, and radar in decibels."""
