"""A package, so that the browser is closed before other tests: Playwright holds an event loop."""
