"""The routes that show and change the fleet, and the status page."""
