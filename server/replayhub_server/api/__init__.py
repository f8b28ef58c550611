"""HTTP: connections, access, routes, the JSON form and the dashboard."""
